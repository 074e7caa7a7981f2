"""The configs that come with the package."""

from pathlib import Path

from app.protocol.errors import ConfigError

_PACKAGE = Path(__file__).parent.parent
# A wheel has them inside the package, a checkout beside it.
_FOLDER = next(f for f in (_PACKAGE / "configs", _PACKAGE.parent / "configs") if f.is_dir())


def config_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def config_text(name: str) -> str:
    name = name.removesuffix(".yaml")
    if name not in config_names():
        raise ConfigError(f"no config is named {name!r}; there are {', '.join(config_names())}")
    return (_FOLDER / f"{name}.yaml").read_text()
