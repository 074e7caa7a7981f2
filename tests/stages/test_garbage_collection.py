"""Garbage collection in a replica that carries streams."""

import asyncio
import gc
import weakref

import pytest

from app.util import process


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def periods(monkeypatch):
    """Python's own collections are off, as they all but are under steady load."""

    async def wait(count):
        for _ in range(count):
            await asyncio.sleep(0)

    monkeypatch.setattr(process, "COLLECT_PERIOD_S", 0)
    monkeypatch.setattr(process, "PERIODS_PER_FULL_COLLECTION", 20)
    thresholds = gc.get_threshold()
    gc.collect()
    gc.disable()
    yield wait
    gc.set_threshold(*thresholds)
    gc.enable()


def is_young(thing):
    return any(each is thing for age in (0, 1) for each in gc.get_objects(age))


async def test_an_open_request_is_walked_once_and_not_in_every_collection(periods):
    process.collect_garbage_in_short_pauses()
    request = Cycle()
    assert is_young(request)
    await periods(3)
    assert not is_young(request)


async def test_the_garbage_of_a_long_request_is_freed_by_the_next_full_collection(periods):
    request = Cycle()
    left = weakref.ref(request)
    process.collect_garbage_in_short_pauses()
    del request
    await periods(10)
    assert left() is not None
    await periods(15)
    assert left() is None
