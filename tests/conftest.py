"""The `--all` option, which adds the soak tests."""


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the long soak tests")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("soak")])
        items[:] = [item for item in items if not item.get_closest_marker("soak")]
