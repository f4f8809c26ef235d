"""What a result has to say about how it was reached."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Note:
    """A sentence for the user. It may quote names from their file, so it is shown as plain text."""

    text: str
    guess: bool = False  # no evidence or measurement backs it
    setting: str | None = None  # the Scenario field that overrules it
