"""What an optimized model has to say of how it runs."""

from collections.abc import Hashable

from thinbit.nn.patch import warn

MOST_NOTES = 64


class Notes:
    """Each subject has at most one, which is taken back once it no longer holds."""

    def __init__(self) -> None:
        self._notes: dict[Hashable, str] = {}
        self._warned: set[str] = set()

    def set(self, subject: Hashable, note: str | None, *, warns: bool = False) -> None:
        """It `warns` of what the user did not ask for, and pays for in speed."""
        if note is None:
            self._notes.pop(subject, None)
            return
        self._notes[subject] = note
        if warns and note not in self._warned and len(self._warned) < MOST_NOTES:
            self._warned.add(note)
            warn(note)

    def all(self) -> list[str]:
        return list(dict.fromkeys([*self._notes.values()]))
