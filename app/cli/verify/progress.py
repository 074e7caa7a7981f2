"""Says on standard error what a run is doing."""

import sys

_ERASE_LINE = "\r\x1b[K"


class Progress:
    """A terminal shows one line, which the next replaces. A log gets every line."""

    def __init__(self) -> None:
        self._step = ""

    def begin(self, step: str) -> None:
        self._step = step
        self.note("")

    def note(self, detail: str) -> None:
        line = f"{self._step}: {detail}" if detail else self._step
        sys.stderr.write(f"{_ERASE_LINE}{line}" if sys.stderr.isatty() else f"{line}\n")
        sys.stderr.flush()

    def clear(self) -> None:
        if sys.stderr.isatty():
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
