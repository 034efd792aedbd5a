"""Finds what the host has changed in its program since the worker was told."""

from collections.abc import Callable
from types import CodeType
from typing import Any

from . import inspection
from .inspection import Globals
from .ledger import Ledger, Part, Variable
from .parts import Edit


class HostChanges:
    """Finds what has changed on the host since it was sent to the worker, for one call.

    Large values take long to compare, so a call compares only those to which its pickle refers.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.replaced: set[Variable] = set()  # whose whole value must be sent
        self.grown: list[Any] = []  # owners that may have variables which the worker lacks
        self._ledger = ledger
        self._edits: dict[Part, list[Edit]] = {}
        self._compared: set[Variable] = set()  # thoroughly
        self._relied_on: set[Variable] = set()

    def __bool__(self) -> bool:
        return bool(self.replaced or self.grown or self._edits)

    def look(self, was_reloaded: Callable[[Globals], bool], *, thoroughly: bool) -> None:
        for owner in list(self._ledger.owners.values()):
            if (subject := owner.get()) is None:
                continue
            if type(subject) is dict and was_reloaded(subject):  # pyright: ignore[reportUnknownArgumentType]
                self.replaced.update(owner.variables.values())
            if owner.count_of_names is not None and owner.count_of_names != inspection.count_of_names(subject):
                self.grown.append(subject)
            for variable in owner.variables.values():
                if inspection.read(subject, variable.name) is not variable.value:
                    self.replaced.add(variable)
                    if type(variable.value) is CodeType:  # new code uses other names
                        self.grown.append(subject)
                elif variable.parts and (thoroughly or not variable.is_large):
                    self._compare(variable, thoroughly=thoroughly)

    def _compare(self, variable: Variable, *, thoroughly: bool) -> None:
        for identity in variable.parts or ():
            part = self._ledger.parts[identity]
            if not thoroughly and part.state.is_costly:
                continue
            if (edits := part.state.edits()) is None:
                self.replaced |= part.holders
            elif edits:
                self._edits[part] = edits
        if thoroughly:
            self._compared.add(variable)

    def edits_to_make(self) -> dict[Part, list[Edit]]:
        return {part: edits for part, edits in self._edits.items() if part.holders - self.replaced}

    def give_up_editing(self, parts: list[Part] | None = None) -> None:
        """Send the values that hold these parts whole, instead of as edits. The default is every edited part."""
        for part in list(self._edits) if parts is None else parts:
            self.replaced |= part.holders
            del self._edits[part]

    def number_of_part(self, value: Any) -> int | None:
        """Returns the number of the worker's copy of a value, or None if that copy cannot be used.

        `check_relied_on` must confirm afterwards that the value has not changed.
        """
        part = self._ledger.parts.get(id(value))
        if not (part and (holders := part.holders - self.replaced)):
            return None
        self._relied_on.add(min(holders, key=lambda each: len(each.parts or ())))  # any holder has all that is in it
        return part.number

    def check_relied_on(self) -> bool:
        """Returns False if the latest pickle refers to a part in which a further change has now been found."""
        count = len(self.replaced) + len(self._edits)
        while self._relied_on:
            if (variable := self._relied_on.pop()) not in self._compared:
                self._compare(variable, thoroughly=True)
        return len(self.replaced) + len(self._edits) == count

    def clear(self) -> None:
        self.replaced, self.grown, self._edits = set(), [], {}
