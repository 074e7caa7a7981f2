"""Adds the small model and the replay worker to the server's tables."""

from app.config.settings import WORKERS
from app.kimi.families import FAMILIES
from app.standin.replay.settings import ReplaySettings
from app.standin.settings import StandInSettings
from app.standin.small_model.family import SMOLLM2


def add_to_tables() -> None:
    WORKERS.update(cpu=StandInSettings, replay=ReplaySettings)
    FAMILIES[SMOLLM2.name] = SMOLLM2
