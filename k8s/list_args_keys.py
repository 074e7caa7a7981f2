"""Rewrites the chart's list of `args` keys: python -m k8s.list_args_keys"""

import dataclasses
from pathlib import Path

import yaml

from app.config.limits import Limits
from app.config.prefill import PrefillSettings
from app.config.settings import WORKERS
from app.util.plugins import load_plugins

FILE = Path(__file__).parent / "chart" / "files" / "args-keys.yaml"
HEADING = "# The keys that the chart accepts. Written by `python -m k8s.list_args_keys`.\n"


def known_keys() -> dict[str, list[str]]:
    from vllm.engine.arg_utils import AsyncEngineArgs

    load_plugins()
    return {
        "args": sorted({key for kind in WORKERS.values() for key in kind.model_fields}),
        "args.limits": sorted(Limits.model_fields),
        "args.prefill": sorted(PrefillSettings.model_fields),
        "args.engine": sorted(field.name for field in dataclasses.fields(AsyncEngineArgs)),
    }


if __name__ == "__main__":
    FILE.write_text(HEADING + yaml.safe_dump(known_keys(), default_flow_style=None, width=80))
