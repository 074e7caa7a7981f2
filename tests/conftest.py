"""Which tests run, in what order, and which of them share one of xdist's processes."""

import pytest

# Fixtures of `e2e/conftest.py`, each a running server that several files use.
SHARED_SERVERS = ("server", "k3", "split", "gang")
# Two clusters that start together on a small machine take longer than one after the other. So one
# process runs every server, and the other has the rest, the slow first.
SERVERS = "servers"
FOLDERS = ("reference", "e2e", "k8s")


@pytest.fixture
def anyio_backend():
    """Makes anyio's plugin run each test that is a coroutine."""
    return "asyncio"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the long soak tests")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the groups of most tests
    config.addinivalue_line("markers", "ends_server: stops a shared server, so it runs last")


def group_of(item):
    """The tests of a group run one after another, so its server or engine starts only once."""
    if item.path.parent.name == "reference" and "launcher" not in item.fixturenames:
        return "reference"
    shared = [name for name in SHARED_SERVERS if name in item.fixturenames]
    return shared[0] if shared and "launcher" in item.fixturenames else item.location[0]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("soak")])
        items[:] = [item for item in items if not item.get_closest_marker("soak")]

    def place(item):
        group, folder = group_of(item), item.path.parent.name
        rank = FOLDERS.index(folder) if folder in FOLDERS else len(FOLDERS)
        return (
            "launcher" not in item.fixturenames,
            rank,
            group,
            bool(item.get_closest_marker("ends_server")),
        )

    for item in items:
        has_server = "launcher" in item.fixturenames
        item.add_marker(pytest.mark.xdist_group(SERVERS if has_server else group_of(item)))
    items.sort(key=place)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item, nextitem):
    """An idle server still takes CPU and memory."""
    is_last = nextitem is None or group_of(nextitem) != group_of(item)
    if (is_last or item.get_closest_marker("ends_server")) and "launcher" in item.funcargs:
        item.funcargs["launcher"].close()
