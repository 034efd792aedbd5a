"""Keeps one copy of the host's program on a worker, for as long as a data connection lasts.

The worker has one of each function, class, cell and module, as the host has, so what one call leaves in a variable is
there for the next. A definition travels once, with the variables that it uses. After that only what the host changes
travels, which is checked before each call into the program.

A call's arguments are one pickle, so objects that they share stay shared. An object that is also in a variable is not
sent again, but is the very one that the worker has.
"""

# The objects here can be of any type.
# pyright: reportUnknownArgumentType=false, reportUnknownVariableType=false
# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false

import contextlib
import pickle
import weakref
from collections import OrderedDict
from typing import Any

from ...common.errors import RemoteError, UnsendableError
from ...common.wire.values import SCALARS, WithAdded
from ..transport.calls import Call, Calls, Target
from ..transport.copies import original_of
from ..transport.handle_codec import Handle, MethodBase, ToPickle
from ..transport.warning import warn
from . import inspection
from .changes import HostChanges
from .inspection import Globals
from .ledger import Ledger, Variable
from .modules import SentModules
from .parts import parts_of
from .pickler import CallPickler, ProgramPickler, explaining_failures
from .update import Update, describe

_REMEMBERED_GENERATORS = 64
_generators_sent = OrderedDict[int, tuple[Any, bytes]]()  # by any session, each with the state that it then had


class SentProgram:
    def __init__(self, calls: Calls) -> None:
        self._calls: Calls = weakref.proxy(calls)
        self._start_afresh()

    def _start_afresh(self) -> None:
        calls = self._calls
        self._connection = calls.connection
        self._ledger = Ledger()
        self._modules = SentModules(lambda target, *args: calls.exchange(target, args))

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
        changes = HostChanges(self._ledger)
        changes.look(self._reload_if_needed, thoroughly=is_sending)
        if changes:
            self._send_changes(changes)
        if is_sending or self._ledger.unused or not all(map(_needs_no_pickle, [*args, *(kwargs or {}).values()])):
            return self._pickled_call((target, tuple(args), kwargs or {}), changes, _first_number_of(args))
        return target, args, kwargs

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

    def _reload_if_needed(self, namespace: Globals) -> bool:
        """Returns True if the host has reloaded this module, as the worker then has too."""
        if not self._modules.was_reloaded(namespace):
            return False
        self._ledger.owners[id(namespace)].is_imported = self._modules.is_imported(namespace)
        return True

    def _pickled_call(self, call: Call, changes: HostChanges, first_number: int) -> Call:
        def number_of(value: Any) -> int | None:
            return self._ledger.number_of_definition(value) or changes.number_of_part(value)

        while True:
            pickler = CallPickler(self._calls.codec.describe_handle, number_of)
            try:
                with explaining_failures():
                    pickler.dump(call)
            except UnsendableError as error:
                raise UnsendableError(f"{self._culprit(call, first_number)} cannot be sent: {error.message}") from None
            if changes.check_relied_on() and not pickler.unknown:
                self._note_generators(pickler)
                return "fleetrpc.program.call", self._arguments_for(pickler), None
            self._update(pickler.unknown, changes)

    def _culprit(self, call: Call, first_number: int) -> str:
        _, args, kwargs = call
        for name, value in [*enumerate(args, first_number), *(kwargs or {}).items()]:
            try:
                parts_of(value, self._calls.codec.describe_handle)
            except UnsendableError:
                return f"argument {name!r}"
        return "the call"

    def _arguments_for(self, pickler: ProgramPickler) -> tuple[Any, ...]:
        unused, self._ledger.unused = self._ledger.unused, []
        return pickler.file.getvalue(), pickler.arrays, pickler.sources, unused

    def _send_changes(self, changes: HostChanges) -> None:
        """Send the worker what has changed on the host.

        The call may not use what has changed, so a value that cannot be sent gives a warning and no error.
        """
        with contextlib.suppress(UnsendableError, RemoteError):
            return self._update([], changes)
        changes.give_up_editing()
        replaced, grown = changes.replaced, changes.grown
        changes.clear()
        for variable in sorted(replaced, key=lambda each: (each.owner.number, each.name)):
            if variable.owner.variables.get(variable.name) is variable:  # or it has come with another
                changes.replaced.add(variable)
                self._update_or_warn(changes, describe(variable.owner.get(), variable.name))
        for subject in grown:
            changes.grown.append(subject)
            self._update_or_warn(changes, "a new attribute")
        return None

    def _update_or_warn(self, changes: HostChanges, what: str) -> None:
        try:
            self._update([], changes)
        except (UnsendableError, RemoteError) as error:
            for each in changes.replaced:
                value = inspection.read(each.owner.get(), each.name)
                self._ledger.record([Variable(each.owner, each.name, value, None)], {})
            for subject in changes.grown:
                self._ledger.owners[id(subject)].count_of_names = inspection.count_of_names(subject)
            changes.clear()
            warn(f"{what} has changed on this host, but the worker keeps what it had: {error.message}")

    def _update(self, definitions: list[Any], changes: HostChanges) -> None:
        while True:
            update = Update(self._calls.codec.describe_handle, self._ledger, self._modules, changes)
            update.write(definitions)
            if not changes.check_relied_on():
                continue
            edited = {part.number: part for part in update.edited}
            out_of_use = self._calls.exchange("fleetrpc.program.update", ([*edited], *self._arguments_for(update)))
            if not out_of_use:
                break
            changes.give_up_editing([edited[number] for number in out_of_use])
        update.commit()
        changes.clear()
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


def _first_number_of(args: tuple[Any, ...]) -> int:
    """Returns the number that errors give the first of `args`, so that arguments which fleetrpc added do not count."""
    return 1 - args.added if isinstance(args, WithAdded) else 1


def _needs_no_pickle(value: Any) -> bool:
    return type(value) in SCALARS or type(value) is bytes or isinstance(value, Handle | MethodBase)
