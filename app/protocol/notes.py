"""The text that the model reads in place of something that it cannot be given."""


def omission_note(subject: str, reason: str) -> str:
    return f"[{subject} was left out: {reason}.]\n"
