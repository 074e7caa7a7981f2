"""What the small model cannot run."""

from app.standin.settings import StandInSettings


class SmallModelSettings(StandInSettings):
    pass
