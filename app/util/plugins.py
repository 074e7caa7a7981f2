"""The one hook by which other code adds workers and model families.

Each entry point of the group names a function, which adds to `app.config.settings.WORKERS` and
`app.kimi.families.FAMILIES`.
"""

from functools import cache
from importlib.metadata import entry_points


@cache
def load_plugins() -> None:
    for entry_point in entry_points(group="kimi_serve.plugins"):
        entry_point.load()()
