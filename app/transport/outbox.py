"""The callee's end of the token streams: one connection to each of its callers."""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec

from app.protocol.errors import ApiError
from app.protocol.messages import Failure
from app.protocol.stream import Address, ChoiceEnded, Failed, Outcome
from app.transport.connection import HEARTBEAT_S, SILENCE_S, Connection

_DECODER = msgspec.msgpack.Decoder(list[ChoiceEnded])


class Sender:
    """One stream to a caller."""

    def __init__(self, connection: "_Outbound", stream: int, scope: asyncio.Timeout) -> None:
        self.stream = stream
        self.send = connection.send
        self.on_choice_ended: Callable[[ChoiceEnded], None] = _ignore
        self._scope = scope

    def cancel_work(self) -> None:
        if not self._scope.expired():
            self._scope.reschedule(0)


class Outbox:
    def __init__(self) -> None:
        self._connections: dict[bytes, asyncio.Task[_Outbound]] = {}  # by the caller's secret

    async def serve(self, address: Address, work: Callable[[Sender], Awaitable[None]]) -> Outcome:
        """Runs the body of a handle call. It is cancelled if the caller goes away.

        That loss is returned, not raised: Serve logs a traceback for each exception, and a
        caller's death would give one for each of its streams.
        """
        try:
            connection = await self._connect(address)
        except OSError:
            return Outcome.LOST
        scope = asyncio.timeout(None)
        sender = Sender(connection, address.stream, scope)
        try:
            async with scope:
                connection.senders[address.stream] = sender
                await work(sender)
        except ApiError as error:
            connection.send(Failed(address.stream, Failure.of(error)))
        except TimeoutError:
            if not scope.expired():
                raise
            return Outcome.LOST
        finally:
            connection.senders.pop(address.stream, None)
            sender.on_choice_ended = _ignore  # the work refers to the sender, which made a cycle
        return Outcome.DONE

    async def _connect(self, address: Address) -> "_Outbound":
        task = self._connections.get(address.secret)
        if task is None or _is_dead(task):
            self._connections = {k: t for k, t in self._connections.items() if not _is_dead(t)}
            task = self._connections[address.secret] = asyncio.create_task(_open(address))
        connection = task.result() if task.done() else await asyncio.shield(task)
        if connection.transport.is_closing():
            raise ConnectionResetError
        return connection


class _Outbound(Connection[ChoiceEnded]):
    def __init__(self) -> None:
        super().__init__(_DECODER)
        self.senders: dict[int, Sender] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._heartbeat()

    def item_received(self, item: ChoiceEnded) -> None:
        if sender := self.senders.get(item.stream):
            sender.on_choice_ended(item)

    def connection_lost(self, error: Exception | None) -> None:
        for sender in self.senders.values():
            sender.cancel_work()

    def _heartbeat(self) -> None:
        if not self.transport.is_closing():
            if self.senders:
                self.flush()
            asyncio.get_running_loop().call_later(HEARTBEAT_S, self._heartbeat)


def _ignore(item: ChoiceEnded) -> None:
    pass


def _is_dead(task: asyncio.Task[_Outbound]) -> bool:
    return task.done() and (task.exception() is not None or task.result().transport.is_closing())


async def _open(address: Address) -> _Outbound:
    async with asyncio.timeout(SILENCE_S):
        loop = asyncio.get_running_loop()
        transport, connection = await loop.create_connection(_Outbound, address.host, address.port)
    transport.write(address.secret)
    return connection
