"""Taking turns at something scarce, so that one API key cannot hold up the others."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary


class Shares:
    def __init__(self, per_key: int, in_all: int) -> None:
        self._per_key, self._all = per_key, asyncio.Semaphore(in_all)
        self._by_key: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def turn(self, key: str) -> AsyncIterator[None]:
        async with self._by_key.setdefault(key, asyncio.Semaphore(self._per_key)), self._all:
            yield
