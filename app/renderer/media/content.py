"""What the decoders take and give."""

from msgspec import Struct

from app.config.limits import Limits
from app.protocol.adaptations import Adaptation
from app.protocol.conversation import Picture
from app.protocol.notes import omission_note


class Vision(Struct, frozen=True):
    """What the served model can be shown."""

    image_patches: int  # 0 for a model that reads only text
    frame_patches: int  # 0 for a model that takes no video
    limits: Limits


class Content(Struct):
    """One file, for the prompt."""

    parts: list[str | Picture] = []
    is_document: bool = False
    adaptations: set[Adaptation] = set()
    cut: str = ""  # the limit at which reading stopped

    def leave_out(self, subject: str, reason: str) -> None:
        self.parts.append(omission_note(subject, reason))
        self.adaptations.add(Adaptation.MEDIA_REDUCED)

    @property
    def pictures(self) -> list[Picture]:
        return [part for part in self.parts if isinstance(part, Picture)]


class Unreadable(Exception):
    """Its text is the reason, for the client and for the model."""


def past_limit(name: str, limits: Limits) -> str:
    return f"it is over the limit of {getattr(limits, name)} (limits.{name})"
