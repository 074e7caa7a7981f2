"""Which tests run, and in what order."""

import pytest

SHARED_SERVERS = ("server", "k3", "pair", "split", "gangs")


@pytest.fixture
def anyio_backend():
    """Makes anyio's plugin run each test that is a coroutine."""
    return "asyncio"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the long soak tests")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("soak")])
        items[:] = [item for item in items if not item.get_closest_marker("soak")]
    # Ray's ports are fixed, so one of xdist's two processes runs every test that starts it. The
    # other runs the rest, and each shared server starts only once.
    for item in items:
        lane = "ray" if "launcher" in item.fixturenames else "others"
        item.add_marker(pytest.mark.xdist_group(lane))
    items.sort(key=lambda item: [name not in item.fixturenames for name in SHARED_SERVERS])
