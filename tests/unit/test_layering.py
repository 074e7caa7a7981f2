"""Which package may import which, read from the source."""

import ast
import re
from pathlib import Path

import pytest

APP = Path(__file__).parent.parent.parent / "app"
PURE = {"protocol", "config", "schema", "kimi", "api", "sizing"}
BASE = PURE | {"util"}
STAGES = {"ingress", "renderer", "parser", "engine"}
UNDER_STAGES = BASE | {"transport", "cluster", "admission", "doctor", "scaling", "store"}
MAY_IMPORT = {
    "protocol": set(),
    "util": {"protocol"},
    "schema": {"protocol"},
    "config": {"protocol", "kimi", "util"},
    "kimi": {"protocol", "schema", "util"},
    "api": BASE,
    "sizing": BASE | {"admission"},
    "transport": BASE,
    "doctor": BASE,
    "cluster": BASE | {"transport"},
    "admission": BASE | {"transport"},
    "standin": BASE,
    "store": BASE,
    **dict.fromkeys(STAGES, UNDER_STAGES),
    "scaling": set(),
    "launch": UNDER_STAGES,
    "main": UNDER_STAGES | STAGES | {"launch"},
    "cli": UNDER_STAGES | STAGES | {"launch"},
}
HEAVY = {"ray", "vllm", "torch", "asyncio"}
COMPAT = {"ray": "app.cluster.ray_compat", "vllm": "app.engine.vllm.compat"}


def module_name(path):
    return ".".join(path.relative_to(APP.parent).with_suffix("").parts).removesuffix(".__init__")


def imported_by(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


TREES = {module_name(path): ast.parse(path.read_text()) for path in APP.rglob("*.py")}
IMPORTS = {module: set(imported_by(tree)) for module, tree in TREES.items() if module != "app"}


def package(name):
    return name.split(".")[1]


def ours(module):
    """The modules of this project that a module imports."""
    names = (name for name in IMPORTS[module] if name.startswith("app."))
    return {name if name in IMPORTS else name.rpartition(".")[0] for name in names} - {"app"}


def test_a_package_imports_only_those_below_it():
    wrong = [
        (module, other)
        for module in IMPORTS
        for other in ours(module)
        if package(other) not in MAY_IMPORT[package(module)] | {package(module)}
    ]
    assert wrong == []


@pytest.mark.parametrize("pure", sorted(PURE))
def test_a_pure_package_reaches_no_ray_vllm_or_asyncio(pure):
    reached = {module for module in IMPORTS if package(module) == pure}
    while more := set().union(*map(ours, reached)) - reached:
        reached |= more
    assert [(m, name) for m in reached for name in IMPORTS[m] if name.split(".")[0] in HEAVY] == []


def test_private_names_of_other_libraries_are_used_only_in_the_compat_modules():
    def private_names(module):
        yield from (
            name for name in IMPORTS[module] if re.match(r"(ray|vllm)\.(.*\.)?_[a-z]", name)
        )
        for node in ast.walk(TREES[module]):
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                owner = ast.unparse(node.value)
                if owner not in ("self", "cls", "super()", "os"):  # `os._exit` is public
                    yield f"{owner}.{node.attr}"

    production = [m for m in IMPORTS if package(m) != "standin" and m not in COMPAT.values()]
    assert [(module, name) for module in production for name in private_names(module)] == []
