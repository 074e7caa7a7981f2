"""A version for each deployment, so that a change to `args` restarts only the stages it affects.

Serve gives every deployment of a config one version, a digest of all of `args`, and replaces the
replicas of any deployment whose version changed.
"""

import hashlib
from functools import cache
from pathlib import Path

from ray.serve import Deployment

from app.cluster.ray_compat import set_version

_PACKAGE = Path(__file__).parent.parent


def pin_version(deployment: Deployment, settings_digest: str) -> None:
    """The version also covers our source: the stages' messages may differ between releases."""
    digest = hashlib.sha256((_source_digest() + settings_digest).encode()).hexdigest()
    set_version(deployment, digest)


@cache
def _source_digest() -> str:
    source = b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))
    return hashlib.sha256(source).hexdigest()
