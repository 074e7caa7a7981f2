"""The store as the event loop uses it. Each call is one transaction, on the store's own threads."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import sqlalchemy as sa

from app.config.ingress import IngressSettings
from app.protocol.errors import ApiError, ErrorCode
from app.store import database
from app.store.records import Records, is_expired
from app.store.tables import records

T = TypeVar("T")
CALL_TIMEOUT_S = 20.0
EXPIRY_PERIOD_S = 60.0
EXPIRY_BATCH = 20  # records in one transaction, during which their owner cannot write
LOG_PERIOD_S = 60.0
logger = logging.getLogger("ray.serve")


class Store:
    def __init__(
        self, url: sa.URL, settings: IngressSettings, clock: Callable[[], float] = time.time
    ) -> None:
        self.life_s, self._max_bytes = settings.store_days * 86_400, settings.store_bytes_per_key
        self._engine, self._clock = database.make_engine(url), clock
        self._threads = ThreadPoolExecutor(database.CONNECTIONS, "store")
        self._is_migrated = False
        self._logged_at = -LOG_PERIOD_S

    async def read(self, owner: str, work: Callable[[Records], T]) -> T:
        return await self.run(lambda connection: work(self._records(connection, owner)))

    async def write(self, owner: str, work: Callable[[Records], T]) -> T:
        """All of `work` or none of it. It is durable when this returns."""

        def locked(own: Records) -> T:
            own.lock()
            return work(own)

        return await self.read(owner, locked)

    async def due(self, limit: int) -> list[tuple[str, str]]:
        """The owners and ids of records whose unfinished work nobody is doing."""
        query = sa.select(records.c.owner, records.c.id).where(records.c.due_at <= self._clock())
        query = query.order_by(records.c.due_at).limit(limit)
        return await self.run(lambda c: [(owner, id) for owner, id in c.execute(query)])

    async def expire(self) -> None:
        def delete_some(own: Records) -> bool:
            for record in (expired := own.expired(EXPIRY_BATCH)):
                own.delete(record)
            return bool(expired)

        query = sa.select(records.c.owner).where(is_expired(self._clock(), self.life_s)).distinct()
        for owner in await self.run(lambda connection: connection.scalars(query).all()):
            while await self.write(owner, delete_some):
                pass

    async def expire_forever(self) -> None:
        while True:
            with contextlib.suppress(ApiError):  # it has been logged
                await self.expire()
            await asyncio.sleep(EXPIRY_PERIOD_S)

    def close(self) -> None:
        self._threads.shutdown()
        self._engine.dispose()

    def _records(self, connection: sa.Connection, owner: str) -> Records:
        return Records(connection, owner, self._clock(), self.life_s, self._max_bytes)

    async def run(self, work: Callable[[sa.Connection], T]) -> T:
        """For the tables that have no owner."""
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                return await asyncio.wrap_future(self._threads.submit(self._transaction, work))
        except database.NewerFormat as error:
            raise self._unavailable(str(error), error) from None
        except (sa.exc.DBAPIError, OSError) as error:
            self._is_migrated = False  # it may come back empty, or from a backup
            message = "The store's database is down or full. The server's log has the cause."
            raise self._unavailable(message, getattr(error, "orig", error)) from None

    def _transaction(self, work: Callable[[sa.Connection], T]) -> T:
        if not self._is_migrated:
            database.migrate(self._engine)
            self._is_migrated = True
        with self._engine.begin() as connection:
            return work(connection)

    def _unavailable(self, message: str, cause: Exception) -> ApiError:
        if time.monotonic() > self._logged_at + LOG_PERIOD_S:
            self._logged_at = time.monotonic()
            first_line = str(cause).partition("\n")[0]  # later ones can quote a row
            logger.error("The store failed: %s: %s", type(cause).__name__, first_line)
        error = ApiError(503, message, code=ErrorCode.STORE_UNAVAILABLE)
        error.retry_after_s = 5
        return error
