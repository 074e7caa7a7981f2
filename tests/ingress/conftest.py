"""Each test starts with no keys in its environment."""

import pytest

from app.ingress.keys import FILE_VARIABLE, KEYS_VARIABLE


@pytest.fixture(autouse=True)
def no_inherited_keys(monkeypatch):
    monkeypatch.delenv(KEYS_VARIABLE, raising=False)
    monkeypatch.delenv(FILE_VARIABLE, raising=False)


@pytest.fixture
def keys_file(tmp_path, monkeypatch):
    path = tmp_path / "keys.yaml"
    monkeypatch.setenv(FILE_VARIABLE, str(path))
    return path
