"""Child processes that build grammars. This module is also their program.

Building is pure Python, so on a thread it would compete with the event loop for the GIL, and could
not be stopped. A child runs at a lower priority, and is killed when its request goes away.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
from asyncio.subprocess import PIPE, Process
from functools import cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from msgspec import Struct

from app.kimi.families import FAMILIES
from app.kimi.grammar.spec import LIMITS, TokenTable
from app.kimi.grammar.turn import Grammar, TurnConstraints, build_grammar
from app.protocol.errors import ApiError, invalid
from app.transport.framing import HEADER_BYTES, frame

CPU_SECONDS = 20.0  # for one grammar; CPU time, so that a busy node refuses no valid request
MAX_BUILDERS, MAX_IDLE_BUILDERS = 8, 2


class BuildRequest(Struct):
    family: str
    control_ids: dict[str, int]
    constraints: TurnConstraints
    budget: int

    def build(self) -> Grammar:
        format = FAMILIES[self.family].format
        return build_grammar(format, self.control_ids, self.constraints, self.budget)


class BuilderPool:
    def __init__(self, cpu_seconds: float = CPU_SECONDS) -> None:
        self._cpu_seconds = cpu_seconds
        self._idle: list[Process] = []
        self._slots = asyncio.Semaphore(MAX_BUILDERS)

    async def warm_up(self) -> None:
        """Starts a child now, so that the first grammar does not wait for one."""
        if not self._idle:
            self._idle.append(await self._start())

    async def close(self) -> None:
        while self._idle:
            await _stop(self._idle.pop())

    async def build(self, request: BuildRequest) -> Grammar:
        async with self._slots:
            self._idle = [child for child in self._idle if child.returncode is None]
            child = self._idle.pop() if self._idle else await self._start()
            try:
                result = await self._ask(child, request)
            except BaseException:
                await _stop(child)
                raise
            if len(self._idle) < MAX_IDLE_BUILDERS:
                self._idle.append(child)
            else:
                await _stop(child)
        if isinstance(result, ApiError):
            raise result
        return result

    async def _start(self) -> Process:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        program = f"from {__name__} import serve; serve({self._cpu_seconds})"
        return await asyncio.create_subprocess_exec(
            sys.executable, "-c", program, stdin=PIPE, stdout=PIPE, env=environment, limit=1 << 20
        )

    async def _ask(self, child: Process, request: BuildRequest) -> Grammar | ApiError:
        assert child.stdin and child.stdout
        child.stdin.write(pickle.dumps(request))
        try:
            size = int.from_bytes(await child.stdout.readexactly(HEADER_BYTES))
            return pickle.loads(await child.stdout.readexactly(size))
        except asyncio.IncompleteReadError:
            status = await child.wait()
        if status == -signal.SIGPROF:
            raise _too_complex(request, f"took over {self._cpu_seconds:g} s of CPU time to build")
        if status == -signal.SIGSEGV:  # llguidance's compiler overflowed its stack
            raise _too_complex(request, "is nested too deeply to compile")
        raise ApiError(503, f"the process that builds grammars ended with status {status}")


async def _stop(child: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        child.kill()
    await child.communicate()


def _too_complex(request: BuildRequest, problem: str) -> ApiError:
    constraints = request.constraints
    where = constraints.answer.where if constraints.answer and not constraints.tools else "tools"
    return invalid(where, f"the grammar {problem}; send fewer or simpler schemas")


def serve(cpu_seconds: float) -> None:
    """The child's main loop. It ends when the Renderer does, which closes its input."""
    os.nice(5)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        try:
            request: BuildRequest = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process
        try:
            reply = pickle.dumps(build_and_compile(request))
        except ApiError as error:
            reply = pickle.dumps(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(frame(reply))
        sys.stdout.buffer.flush()


def build_and_compile(request: BuildRequest) -> Grammar:
    """The engine core cannot stop llguidance's compiler, so it gets only what has compiled here."""
    grammar = request.build()
    tokenizer = _small_tokenizer(max(request.control_ids.values()) + 1)
    if LLMatcher(tokenizer, grammar.spec.lark, log_level=0, limits=LIMITS).is_error():
        raise _too_complex(request, "is too large to compile")
    return grammar


@cache
def _small_tokenizer(size: int) -> LLTokenizer:
    """Compiling needs only the number of tokens, not their text."""
    return LLTokenizer(TokenizerWrapper(TokenTable([b""] * size, eos_token_id=0)), slices=[])
