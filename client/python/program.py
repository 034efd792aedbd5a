"""Keeps one copy of the host's program on a worker, for as long as a data connection lasts.

The worker has one of each function, class, cell and module, as the host has, so what one call leaves in a variable is
there for the next. A definition travels once, with the variables that it uses. A variable travels again only when it
has changed on the host, which is checked before each call into the program.

A call's arguments are one pickle, so objects that they share stay shared. An object that is also in a variable is not
sent again, but is the very one that the worker has.
"""

# The objects here can be of any type.
# pyright: reportUnknownArgumentType=false, reportUnknownVariableType=false
# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false

import pickle
import weakref
from collections import OrderedDict
from types import CodeType
from typing import Any

from ...common.errors import RemoteError, UnsendableError
from ...common.wire.values import SCALARS, WithAdded
from ..transport.calls import Call, Calls, Target
from ..transport.copies import original_of
from ..transport.handle_codec import Handle, MethodBase, ToPickle
from ..transport.warning import warn
from . import inspection
from .ledger import Ledger, Variable
from .modules import SentModules
from .pickler import CallPickler, ProgramPickler, explaining_failures, snapshot_of
from .update import Update, describe

_REMEMBERED_GENERATORS = 64
_generators_sent = OrderedDict[int, tuple[Any, bytes]]()  # by any session, each with the state that it then had


class Program:
    def __init__(self, calls: Calls) -> None:
        self._calls: Calls = weakref.proxy(calls)
        self._start_afresh()

    def _start_afresh(self) -> None:
        calls = self._calls
        self._connection = calls.connection
        self._ledger = Ledger()
        self._modules = SentModules(lambda target, *args: calls.exchange(target, args))
        self._checked: set[Variable] = set()  # for the present call, with all that is inside them
        self._changed: set[Variable] = set()
        self._relied_on: set[Variable] = set()  # by the latest pickle, which refers to their parts

    def has_sent(self, value: Any) -> bool:
        return bool(self._ledger.number_of_definition(value)) or id(value) in self._ledger.parts

    def class_numbered(self, number: int) -> type | None:
        return self._ledger.classes.get(number)

    def prepare(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Call:
        """Brings the worker up to date for a call into the program, and gives the call to make in its place."""
        if self._connection is not self._calls.connection:
            self._start_afresh()
        is_sending = bool(args) and type(args[0]) is ToPickle  # `Session.remote`
        if not (is_sending or self._is_programs(target) or self._has_programs_handle([*args, kwargs])):
            return target, args, kwargs
        if is_sending:
            args = args[0].value, *args[1:]
        self._ledger.forget_the_dead()
        try:
            self._look_for_changes(thoroughly=is_sending)
            if is_sending or self._ledger.unused or not all(map(_needs_no_pickle, [*args, *(kwargs or {}).values()])):
                return self._pickled_call(target, args, kwargs)
            return target, args, kwargs
        finally:
            self._checked, self._changed = set(), set()

    def _is_programs(self, value: Any) -> bool:
        handle = vars(value)["_target"] if isinstance(value, MethodBase) else value
        return isinstance(handle, Handle) and "takes_pickles" in vars(handle)["_details"]

    def _has_programs_handle(self, values: Any, depth: int = 0) -> bool:
        if (original := original_of(values)) is not None:
            return self._is_programs(original)
        if isinstance(values, dict):
            values = [*values.values()]
        if not isinstance(values, list | tuple):
            return self._is_programs(values)
        if depth > 3 or SCALARS.issuperset(map(type, values)):
            return False
        return any(self._has_programs_handle(each, depth + 1) for each in values)

    def _pickled_call(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Call:
        while True:
            pickler = CallPickler(self._calls.codec.describe_handle, self._number_of)
            self._relied_on = set()
            try:
                with explaining_failures():
                    pickler.dump((target, tuple(args), kwargs or {}))
            except UnsendableError as error:
                raise UnsendableError(f"{self._culprit(args, kwargs or {})} cannot be sent: {error.message}") from None
            self._check_those_relied_on()
            if not (pickler.unknown or self._changed):
                self._note_generators(pickler)
                return "fleetrpc.program.call", self._arguments_for(pickler), None
            self._update(pickler.unknown, [])

    def _culprit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        first = 1 - args.added if isinstance(args, WithAdded) else 1
        for name, value in [*enumerate(args, first), *kwargs.items()]:
            try:
                snapshot_of(value, self._calls.codec.describe_handle)
            except UnsendableError:
                return f"argument {name!r}"
        return "the call"

    def _arguments_for(self, pickler: ProgramPickler) -> tuple[Any, ...]:
        unused, self._ledger.unused = self._ledger.unused, []
        return pickler.file.getbuffer(), pickler.arrays, pickler.sources, unused

    # Finding what has changed.

    def _look_for_changes(self, *, thoroughly: bool) -> None:
        """Reading through a large value takes long, so an ordinary call only sees whether it was replaced."""
        grown: list[Any] = []
        for owner in list(self._ledger.owners.values()):
            if (subject := owner.get()) is None:
                continue
            if type(subject) is dict and self._modules.was_reloaded(subject):
                owner.is_imported = self._modules.is_imported(subject)
                self._changed.update(owner.variables.values())
            if owner.count_of_names is not None and owner.count_of_names != inspection.count_of_names(subject):
                grown.append(subject)
            for variable in owner.variables.values():
                if inspection.read(subject, variable.name) is not variable.value:
                    self._changed.add(variable)
                    grown += [subject] if type(variable.value) is CodeType else []  # new code uses other names
                elif (snapshot := variable.snapshot) and snapshot.parts and (thoroughly or not snapshot.is_large):
                    self._check(variable)
        if self._changed or grown:
            self._send_changes(grown)

    def _check(self, variable: Variable) -> None:
        self._checked.add(variable)
        try:
            now = snapshot_of(variable.value, self._calls.codec.describe_handle).digest
        except UnsendableError:
            now = None
        if not variable.snapshot or now != variable.snapshot.digest:
            self._changed.add(variable)

    def _check_those_relied_on(self) -> bool:
        """Returns True if the latest pickle refers to a part that has turned out to be changed."""
        count = len(self._changed)
        for variable in self._relied_on - self._checked:
            self._check(variable)
        return len(self._changed) > count

    def _number_of(self, value: Any) -> int | None:
        return self._ledger.number_of_definition(value) or self._number_of_part(value)

    def _number_of_part(self, value: Any) -> int | None:
        part = self._ledger.parts.get(id(value))
        if part and (unchanged := part.holders - self._changed):
            self._relied_on |= unchanged
            return part.number
        return None

    # Sending it.

    def _send_changes(self, grown: list[Any]) -> None:
        """The call may not use what has changed, so a value that cannot be sent gives a warning and no error."""
        try:
            return self._update([], grown)
        except (UnsendableError, RemoteError):
            changed, self._changed = self._changed, set()
        for variable in sorted(changed, key=lambda each: (each.owner.number, each.name)):
            if variable.owner.variables.get(variable.name) is variable:  # or it has come with another
                self._changed = {variable}
                self._update_or_warn([], describe(variable.owner.get(), variable.name))
        for subject in grown:
            self._update_or_warn([subject], "a new attribute")
        return None

    def _update_or_warn(self, grown: list[Any], what: str) -> None:
        try:
            self._update([], grown)
        except (UnsendableError, RemoteError) as error:
            for each in self._changed:
                value = inspection.read(each.owner.get(), each.name)
                self._ledger.record([Variable(each.owner, each.name, value, None)], {})
            for subject in grown:
                self._ledger.owners[id(subject)].count_of_names = inspection.count_of_names(subject)
            self._changed = set()
            warn(f"{what} has changed on this host, but the worker keeps what it had: {error.message}")

    def _update(self, definitions: list[Any], grown: list[Any]) -> None:
        while True:
            update = Update(self._calls.codec.describe_handle, self._ledger, self._modules, self._number_of_part)
            self._relied_on = set()
            alive = [each for each in self._changed if each.owner.get() is not None]
            update.write(definitions, sorted(alive, key=lambda each: (each.owner.number, each.name)), grown)
            if not self._check_those_relied_on():
                break
        self._calls.exchange("fleetrpc.program.update", self._arguments_for(update))
        self._checked.update(update.commit())
        self._changed = set()
        self._note_generators(update)
        for text in update.warnings:
            warn(text)

    def _note_generators(self, pickler: ProgramPickler) -> None:
        for generator in pickler.generators:
            state = pickle.dumps(generator)
            is_repeated = _generators_sent.pop(id(generator), (None, None))[1] == state
            _generators_sent[id(generator)] = generator, state
            if len(_generators_sent) > _REMEMBERED_GENERATORS:
                _generators_sent.popitem(last=False)
            if is_repeated:
                warn(
                    f"a {type(generator).__name__} is sent again in the same state, so its random numbers will repeat: "
                    "drawing on a worker does not advance it here; send a new seed each time"
                )


def _needs_no_pickle(value: Any) -> bool:
    return type(value) in SCALARS or type(value) is bytes or isinstance(value, Handle | MethodBase)
