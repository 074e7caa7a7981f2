"""The server's status and its sessions, gathered from every stage."""

import asyncio
import time
from collections import Counter, defaultdict

from msgspec.structs import asdict

from app.admission.overview import SAMPLE_PERIOD_S, SAMPLES
from app.config.settings import Settings
from app.ingress.access.keys import Key, Keys
from app.ingress.access.usage import UsageMeter
from app.ingress.admin import advice
from app.ingress.admin.activity import RECENT_REQUESTS, LastTurn, Listing
from app.ingress.admin.cluster import Cluster
from app.ingress.catalog import versions
from app.ingress.stages import Stages
from app.protocol.conversation import Json
from app.protocol.errors import ApiError, ErrorCode
from app.protocol.overview import Overview, SessionOverview

SPEED_WINDOW_S = 120
_NO_TURN = LastTurn("", 0.0, "", None, None)


def visible_to(key: Key) -> str | None:
    """The name of the key whose work this one may see; None for all."""
    return None if key.admin else key.name


class LiveView:
    def __init__(
        self, settings: Settings, stages: Stages, cluster: Cluster, keys: Keys, meter: UsageMeter
    ) -> None:
        self._settings, self._stages, self._cluster = settings, stages, cluster
        self._keys, self._meter = keys, meter

    async def status(self, key: Key) -> Json:
        """It names no key but the caller's. Only an admin gets the counts of tokens."""
        overview, replicas, by_replica, engine = await asyncio.gather(
            self._overview(),
            self._cluster.replicas(),
            self._cluster.ask_ingresses("traffic"),
            self._stages.known_engine(),
        )
        traffic: defaultdict[int, Counter[str]] = defaultdict(Counter)
        for periods in by_replica:
            for at, counts in periods.items():
                traffic[at].update(counts)
        lately = (c for at, c in traffic.items() if at > time.time() - SPEED_WINDOW_S)
        speed = _speed(sum(lately, Counter()))
        target = (overview or Overview()).target_tokens_per_s
        problems = [
            *advice.about_stages(replicas),
            *advice.about_the_ingress(self._keys.file_is_broken, self._meter.is_failing),
            *advice.about_load(overview or Overview(), replicas, speed, target),
        ]
        if overview is None:
            action = (
                "A Parser starts its owner again within seconds. If not, read the Parser's log."
            )
            problems.append(advice.Advice("error", "The session table does not answer.", action))
        overview = overview or Overview()
        return {
            "healthy": not any(problem.level == "error" for problem in problems),
            "advice": problems,
            "key": {"name": key.name, "admin": key.admin},
            "model": self._settings.model,
            "served_as": self._settings.model_name,
            "notice": self._settings.notice,
            "version": versions()["version"],
            "replicas": replicas,
            "engines": overview.engines,
            "tiers": engine and {"gpu": engine.gpu_cache_tokens, "host": engine.host_cache_tokens},
            "sessions": overview.counts,
            "tokens_per_s": speed,
            "target_tokens_per_s": target,
            "history": _history(overview, traffic, with_tokens=key.admin),
        }

    async def sessions(self, key: Key) -> Json:
        listings: list[Listing]
        overview, listings = await asyncio.gather(
            self._stages.ask_owner("sessions", visible_to(key)),
            self._cluster.ask_ingresses("listing", visible_to(key)),
        )
        rows = [row for listing in listings for row in listing.requests]
        rows.sort(key=lambda row: (not row.open, -row.started_at))
        return {
            "sessions": [_session(session, listings) for session in overview.sessions],
            "requests": rows[: sum(row.open for row in rows) + RECENT_REQUESTS],
        }

    async def cancel_request(self, key: Key, id: str) -> Json:
        if not sum(await self._cluster.ask_ingresses("cancel", visible_to(key), id, ())):
            raise ApiError(404, "No such open request.")
        return {"id": id, "cancelled": True}

    async def end_session(self, key: Key, id: str) -> Json:
        is_an_id = 0 < len(id) <= 16 and all(digit in "0123456789abcdef" for digit in id)
        keys = is_an_id and await self._stages.ask_owner(
            "end_session", int(id, 16), visible_to(key)
        )
        if not keys:
            raise ApiError(404, "No such session.")
        cancelled = await self._cluster.ask_ingresses("cancel", visible_to(key), "", set(keys))
        return {"id": id, "ended": True, "cancelled_requests": sum(cancelled)}

    async def drain(self, key: Key, target: str, is_on: bool) -> Json:
        if not key.admin:
            raise ApiError(403, "Only an admin key may drain.", code=ErrorCode.FORBIDDEN)
        if not (engines := await self._stages.ask_owner("drain", target, is_on)):
            raise ApiError(404, f"No Engine has the name or the node {target[:128]!r}.")
        return {"engines": engines, "draining": is_on}

    async def _overview(self) -> Overview | None:
        try:
            return await self._stages.ask_owner("status")
        except ApiError:
            return None


def _session(session: SessionOverview, listings: list[Listing]) -> Json:
    turns = (each.last_turns[k] for each in listings for k in session.keys if k in each.last_turns)
    turn, fields = max(turns, key=lambda turn: turn.at, default=_NO_TURN), asdict(session)
    del fields["keys"], fields["caller"]
    return fields | {
        "id": f"{session.id:016x}",  # JavaScript would round it as a number
        "key": session.caller,
        "client": turn.client,
        "hit_rate": turn.hit_rate,
        "tokens_per_s": turn.tokens_per_s,
    }


def _speed(counts: Counter[str]) -> float | None:
    """Of one stream, while it decodes."""
    return (
        round(1000 * counts["timed_tokens"] / counts["timed_ms"], 1) if counts["timed_ms"] else None
    )


def _history(overview: Overview, traffic: dict[int, Counter[str]], with_tokens: bool) -> Json:
    """The last hour, as one list for each series. A null stands where nothing is known."""
    last = int(time.time() // SAMPLE_PERIOD_S * SAMPLE_PERIOD_S)
    times = range(last - (SAMPLES - 1) * SAMPLE_PERIOD_S, last + 1, SAMPLE_PERIOD_S)
    by_time = {sample.at: sample for sample in overview.history}
    samples, counts = [by_time.get(at) for at in times], [traffic[at] for at in times]
    series: Json = {
        "at": list(times),
        "live": [sample and sample.live for sample in samples],
        "waiting": [sample and sample.waiting for sample in samples],
        "fullness": [sample and sample.fullness for sample in samples],
        "tokens_per_s": list(map(_speed, counts)),
    }
    if with_tokens:  # the last period is not over
        rates = [round(c["completion_tokens"] / SAMPLE_PERIOD_S, 1) for c in counts[:-1]]
        series["output_tokens_per_s"] = [*rates, None]
    return series
