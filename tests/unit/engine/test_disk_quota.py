"""The disk tier's limit, its folder, and what tells one model's files from another's."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.doctor.disk import private_folder
from app.engine.disk.quota import Quota
from app.engine.disk.setup import checkpoint_identity


def write(folder, name, limit=1_000):
    with Quota(folder, limit).room_for(100):
        (path := folder / f"{name}.bin").write_bytes(bytes(100))
        os.utime(path, (name, name))
        return 100 * sum(name.endswith(".bin") for name in os.listdir(folder))


def test_writers_that_share_a_folder_never_pass_its_limit(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        sizes = list(pool.map(lambda name: write(tmp_path, name), range(400)))
    assert 900 <= max(sizes) <= 1_000


@pytest.mark.parametrize("count", [None, b"", b"\0\0"])
def test_the_oldest_files_go_even_if_the_count_was_lost(tmp_path, count):
    for name in range(10):
        write(tmp_path, name)
    if count is not None:
        (tmp_path / "bytes-used").write_bytes(count)
    write(tmp_path, 10)
    assert sorted(int(path.stem) for path in tmp_path.glob("*.bin")) == list(range(2, 11))


def test_the_folder_is_private_and_is_no_link(tmp_path):
    folder = private_folder(str(tmp_path))
    folder.chmod(0o777)
    assert private_folder(str(tmp_path)).stat().st_mode & 0o777 == 0o700
    folder.rmdir()
    folder.symlink_to(tmp_path)
    with pytest.raises(PermissionError):
        private_folder(str(tmp_path))


def test_new_weights_under_the_old_name_are_another_model(tmp_path):
    (weights := tmp_path / "model.safetensors").write_bytes(b"old")
    os.utime(weights, (1, 1))
    before = checkpoint_identity(str(tmp_path), None)
    assert checkpoint_identity(str(tmp_path), None) == before
    weights.write_bytes(b"new")
    assert checkpoint_identity(str(tmp_path), None) != before
