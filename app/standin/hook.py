"""Adds the small model and the replay worker to the server's tables."""

from app.config.settings import WORKERS
from app.kimi.families import FAMILIES
from app.standin.replay.settings import ReplaySettings
from app.standin.small_model.family import SMOLLM2
from app.standin.small_model.settings import SmallModelSettings


def add_to_tables() -> None:
    WORKERS.update(cpu=SmallModelSettings, replay=ReplaySettings)
    FAMILIES[SMOLLM2.name] = SMOLLM2
