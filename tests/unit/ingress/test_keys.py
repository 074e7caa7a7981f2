"""Named keys, their file, and `kimi-serve key`."""

import sys
from hashlib import sha256
from unittest.mock import ANY

import pytest

from app.cli.main import main
from app.ingress.access.keys import ANONYMOUS, READS_TO_REVOKE, Key, Keys
from app.protocol.errors import ApiError, ConfigError

SECRET = "sk-very-secret"
FILE = f"""\
# The platform team
- name: Zoë
  key: {SECRET}
  priority: 2
  tokens_per_minute: 1_000_000
  cache_group: platform
- name: ci
  sha256: {sha256(b"ci-key").hexdigest().upper()}
  max_open_requests: 4
  cache_group: platform
- {{name: NO, key: 0123}}
"""


def who(keys, key):
    """What the server knows about a key, or None if it refuses it."""
    try:
        return keys.identify({b"authorization": f"Bearer {key}".encode()})
    except ApiError as error:
        assert error.status == 401
        return None


def reload(keys):
    keys.reload()
    keys.reload()


def test_a_server_without_keys_is_open():
    assert Keys(False).identify({}) is ANONYMOUS


def test_the_variable_names_its_keys_by_position_and_keeps_their_caches_apart(monkeypatch):
    monkeypatch.setenv("KIMI_API_KEYS", "one, two,one")
    keys = Keys(False)
    one, two = who(keys, "one"), keys.identify({b"x-api-key": b"two"})
    assert (one.name, two.name, who(keys, ""), who(keys, "three")) == ("env-1", "env-2", None, None)
    assert one.cache_salt != two.cache_salt
    assert {key.cache_salt for key in Keys(share_cache=True).by_name.values()} == {""}


@pytest.mark.parametrize("variable", ["KIMI_API_KEYS", "KIMI_API_KEYS_FILE"])
def test_an_empty_variable_does_not_open_the_server(monkeypatch, variable):
    monkeypatch.setenv(variable, "")
    with pytest.raises(ConfigError, match=f"{variable} is set but"):
        Keys(False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_gives_the_same_keys_however_it_was_saved(keys_file, encoding, newline):
    keys_file.write_text(FILE, encoding=encoding, newline=newline)
    keys = Keys(False)
    salt = who(keys, SECRET).cache_salt
    assert who(keys, SECRET) == Key("Zoë", salt, priority=2, tokens_per_minute=1_000_000, owner=ANY)
    assert who(keys, "ci-key") == Key("ci", salt, max_open_requests=4, owner=ANY)
    assert who(keys, "0123").name == "NO" and who(keys, "0123").cache_salt not in (salt, "")
    assert who(keys, sha256(b"ci-key").hexdigest()) is None


def test_entries_can_share_fields_through_a_yaml_merge(keys_file):
    keys_file.write_text("- &a {name: a, key: a, priority: 3}\n- {<<: *a, name: b, key: b}")
    assert who(Keys(False), "b").priority == 3


def test_the_file_can_name_a_key_that_is_also_in_the_variable(keys_file, monkeypatch):
    monkeypatch.setenv("KIMI_API_KEYS", f"{SECRET},other")
    keys_file.write_text(FILE)
    keys = Keys(False)
    assert (who(keys, SECRET).name, who(keys, "other").name) == ("Zoë", "env-2")


BROKEN = {
    "": "holds no key",
    "# nobody yet\n": "holds no key",
    "[]": "holds no key",
    "[" * 5_000: "nested too deeply",
    SECRET: "must be a list",
    f"name: a\nkey: {SECRET}": "must be a list",
    f"- {SECRET}": r"entry 1 \(line 1\) must have",
    f"- name: a\n  {SECRET}: 1": "'a': a field is unknown",
    f"- name: a\n  key: {SECRET}\n  priorty: 1": "did you mean `priority`",
    f"- name: a\n  sha256: {SECRET}": "'a': `sha256`",
    f"- name: a\n  sha256: {sha256(b'').hexdigest()}": "hash of an empty key",
    "- name: a\n  key:": "'a': give either",
    "- name: a\n  key: ' '": "'a': `key`",
    f"- name: a\n  key: [{SECRET}]": "'a': `key`",
    f"- {{name: a, key: a}}\n- key: {SECRET}": r"entry 2 \(line 2\): `name`",
    f"- name: a\n  key: {SECRET}\n  tokens_per_minute: 10k": "'a': `tokens_per_minute`",
    f"- name: a\n  key: {SECRET}\n  max_open_requests: 0": "'a': `max_open_requests`",
    f"- name: a\n  key: {SECRET}\n  name: b\n  key: b": "lack its `-`",
    f'- name: "a\\nb"\n  key: {SECRET}': "control character",
    f"- {{name: a, key: {SECRET}}}\n- {{name: a, key: b}}": "two entries have the name 'a'",
    f"- {{name: a, key: {SECRET}}}\n- {{name: b, key: {SECRET}}}": "'a' and 'b' have the same",
    f"- name: a\n  key: *{SECRET}": "line 2 is not valid YAML",
    f"- name: a\n\tkey: {SECRET}": "line 2 is not valid YAML",
    f"- name: a\n  key: {SECRET}\0": "not text",
}


@pytest.mark.parametrize(("text", "cause"), BROKEN.items(), ids=lambda text: text[:40])
def test_a_broken_file_is_refused_by_its_cause_and_no_key_is_shown(keys_file, text, cause):
    keys_file.write_text(text)
    with pytest.raises(ConfigError, match=cause) as refusal:
        Keys(False)
    assert SECRET not in str(refusal.value) and str(keys_file) in str(refusal.value)


@pytest.mark.parametrize("text", ["", "- name: a\n  key: [", None])
def test_a_file_that_breaks_or_vanishes_keeps_the_last_good_keys(keys_file, text):
    keys_file.write_text(FILE)
    keys = Keys(False)
    keys_file.unlink() if text is None else keys_file.write_text(text)
    reload(keys)
    assert keys.file_is_broken and who(keys, SECRET) and not who(keys, "")
    keys_file.write_text(FILE)
    reload(keys)
    assert not keys.file_is_broken


A, B = "- {name: a, key: first}\n", f"- name: b\n  sha256: {sha256(b'second').hexdigest()}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("", []),
        ("[]", []),
        (f"{A}  priorty: [", ["first"]),
        (f"# {A}{B}  priorty: 1", ["second"]),
        (f"{A}{B}- {{name: a, key: third}}", ["first", "second"]),
    ],
)
def test_a_removed_key_stops_working_though_the_file_is_broken(keys_file, text, left, encoding):
    keys_file.write_text(A + B)
    keys = Keys(False)
    keys_file.write_text(text, encoding)
    for _ in range(READS_TO_REVOKE):
        assert who(keys, "first") and who(keys, "second")
        keys.reload()
    assert [key for key in ("first", "second", "third", "") if who(keys, key)] == left


def test_a_half_written_file_is_not_loaded(keys_file):
    keys_file.write_text(FILE)
    keys = Keys(False)
    for text in (FILE[: FILE.index("- name: ci")], FILE + "- {name: new, key: new}"):
        keys_file.write_text(text)
        keys.reload()
        assert who(keys, "ci-key") and not who(keys, "new")
    keys.reload()
    assert who(keys, "new")


def test_a_secret_is_followed_through_the_symlink_swap_of_kubernetes(keys_file, tmp_path):
    def publish(version):
        (tmp_path / version).mkdir()
        (tmp_path / version / "keys.yaml").write_text(f"- {{name: a, key: {version}}}")
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish("old")
    keys_file.symlink_to("..data/keys.yaml")
    keys = Keys(False)
    publish("new")
    reload(keys)
    assert who(keys, "new") and not who(keys, "old")


def test_the_key_command_prints_an_entry_that_can_be_appended(keys_file, monkeypatch, capsys):
    options = ["--priority", "-1", "--tokens-per-minute", "5", "--max-open-requests", "2"]
    monkeypatch.setattr(sys, "argv", ["kimi-serve", "key", "night: batch #1", *options])
    assert main() == 0
    printed = capsys.readouterr()
    keys_file.write_text(FILE.rstrip() + printed.out)
    secret = printed.err.split()[-1]
    key = who(Keys(False), secret)
    assert (
        key == Key("night: batch #1", key.cache_salt, -1, 2, 5, owner=ANY)
        and secret not in printed.out
    )
