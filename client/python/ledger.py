"""What a worker has of the host's program, and how each variable was when it was sent."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CellType, ModuleType
from typing import Any

from ...common.system.references import is_only_in
from .parts import PartState


@dataclass(eq=False)
class Owner:
    """A definition, a module's globals or a cell, of which the worker has its own under `number`."""

    number: int
    get: Callable[[], Any]  # gives None once the host has no more use for it
    variables: dict[str, "Variable"] = field(default_factory=dict[str, "Variable"])
    count_of_names: int | None = None  # if all its names are sent, so that new ones must be too
    is_imported: bool = False  # so the worker has its own value for each variable, besides what is sent

    @classmethod
    def of(cls, subject: Any, number: int) -> "Owner":
        if type(subject) is CellType:  # which allows no weak reference
            held = [subject]
            return cls(number, lambda: None if is_only_in(held, 0) else held[0])
        try:
            return cls(number, weakref.ref(subject))
        except TypeError:
            return cls(number, lambda: subject)


@dataclass(eq=False)
class Variable:
    owner: Owner
    name: str
    value: Any
    parts: dict[int, Any] | None  # by their ids; None if the value was not sent
    is_large: bool = False  # it has so many items that comparing them takes long


@dataclass(eq=False)
class Part:
    """An object that can change, in the values of `holders`. The worker has its own under `number`."""

    number: int
    state: PartState
    holders: set[Variable] = field(default_factory=set[Variable])


class Ledger:
    def __init__(self) -> None:
        self.numbers = itertools.count(1)
        self.owners: dict[int, Owner] = {}  # by the id of their subject
        self.parts: dict[int, Part] = {}  # by their id, which their holders keep from being reused
        self.classes = weakref.WeakValueDictionary[int, type]()  # by their number
        self.unused: list[int] = []  # numbers that the worker is yet to forget

    def variables(self) -> Iterator[Variable]:
        return (each for owner in list(self.owners.values()) for each in list(owner.variables.values()))

    def owner_of(self, subject: Any) -> Owner | None:
        owner = self.owners.get(id(subject))
        return owner if owner and owner.get() is subject else None

    def number_of_definition(self, value: Any) -> int | None:
        if isinstance(value, ModuleType):
            owner = self.owner_of(vars(value))
            return owner.number if owner and owner.count_of_names is not None else None
        owner = None if type(value) in (dict, CellType) else self.owner_of(value)
        return owner and owner.number

    def add_owner(self, subject: Any, owner: Owner) -> None:
        if (past := self.owners.get(id(subject))) and past is not owner:
            self._forget_owner(past)
        self.owners[id(subject)] = owner
        if isinstance(subject, type):
            self.classes[owner.number] = subject

    def record(self, variables: list[Variable], new_parts: dict[int, Part]) -> None:
        """Notes values that the worker has got, and the parts that were sent with them."""
        replaced = [past for each in variables if (past := each.owner.variables.get(each.name))]
        for identity, part in new_parts.items():
            if stale := self.parts.get(identity):
                self.unused.append(stale.number)
            self.parts[identity] = part
        for variable in variables:
            variable.owner.variables[variable.name] = variable
            for identity in variable.parts or ():
                self.parts[identity].holders.add(variable)
        for variable in replaced:
            self._release_parts_of(variable)

    def forget_the_dead(self) -> None:
        """Forget the owners that were garbage collected. It loops, since forgetting a function can free others."""
        while dead := [identity for identity, owner in self.owners.items() if owner.get() is None]:
            while dead:
                self._forget_owner(self.owners.pop(dead.pop()))

    def _forget_owner(self, owner: Owner) -> None:
        self.unused.append(owner.number)
        while owner.variables:
            self._release_parts_of(owner.variables.popitem()[1])

    def _release_parts_of(self, variable: Variable) -> None:
        for identity in variable.parts or ():
            if part := self.parts.get(identity):
                part.holders.discard(variable)
                if not part.holders:
                    self.unused.append(self.parts.pop(identity).number)
