"""Keeps a folder of files under a size, among all the processes that write to it."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

TRIM_TO = 0.9  # of the limit; a trim lists every file, so it must be rare
_COUNT, _WRITERS = "bytes-used", "writers"


class Quota:
    """Writers add to a shared count before they write. When it would pass the limit, one of them
    waits for the others, deletes the oldest files, and counts again. So a crash or a failed write
    leaves the count too high, and never too low."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self._limit = folder, limit_bytes

    @contextlib.contextmanager
    def room_for(self, size: int) -> Iterator[None]:
        if size > TRIM_TO * self._limit:
            raise OSError(f"{size} bytes do not fit in a disk tier of {self._limit}")
        with self._open(_WRITERS) as writers:
            with self._open(_COUNT) as count:
                fcntl.flock(count, fcntl.LOCK_EX)
                text = count.read()
                used = int(text) if text.isdigit() else self._limit
                if used + size > self._limit:
                    fcntl.flock(writers, fcntl.LOCK_EX)
                    used = self._trim(int(TRIM_TO * self._limit) - size)
                fcntl.flock(writers, fcntl.LOCK_SH)
                count.seek(0)
                count.write(b"%020d" % (used + size))
                count.truncate()
            yield

    def _open(self, name: str) -> BinaryIO:
        return open(os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)

    def _trim(self, size: int) -> int:
        """Returns the bytes that remain."""
        files = []
        for folder, _, names in os.walk(self._folder):
            for name in names:
                if name.endswith((".bin", ".tmp")):
                    with contextlib.suppress(FileNotFoundError):
                        status = os.stat(path := os.path.join(folder, name))
                        files.append((status.st_mtime_ns, status.st_size, path))
        used = sum(file_size for _, file_size, _ in files)
        for _, file_size, path in sorted(files):
            if used <= size:
                break
            Path(path).unlink(missing_ok=True)
            used -= file_size
            with contextlib.suppress(OSError):  # unless other files are in it
                os.rmdir(os.path.dirname(path))
        return used
