"""The folder of the disk tier: making it private, and measuring it."""

import os
import tempfile
import time
from pathlib import Path

_PROBE_BYTES = 128 << 20


def private_folder(parent: str) -> Path:
    """The tier deletes files, so it keeps to a folder of its own, which only its user can enter."""
    folder = Path(parent, f"kimi-serve-kv-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        raise PermissionError(f"{folder} is a link, or belongs to another user")
    folder.chmod(0o700)
    return folder


def read_bytes_per_s(folder: Path) -> float:
    """By one thread, past the page cache. Raises OSError if the folder cannot be written."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(os.urandom(1 << 20) * (_PROBE_BYTES >> 20))
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        started = time.perf_counter()
        while file.read(16 << 20):
            pass
        return _PROBE_BYTES / (time.perf_counter() - started)
