"""Handles, and how they and the values beyond the plain ones pass to and from the wire."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...common.errors import UnsendableError
from ...common.wire.features import OWN_CODE
from ...common.wire.values import Handles

if TYPE_CHECKING:
    from .calls import Calls


class Handle:
    """An object that stays on the worker until this is dropped."""

    def __init__(self, calls: "Calls", number: int, details: dict[str, Any]) -> None:
        self._calls = calls
        self._connection = calls.connection
        self._number = number
        self._details = details
        self._made_by_call = calls.current_call or 0  # none made one that was fetched ahead

    def __del__(self) -> None:
        self._connection.dropped.append(self._number)
        if {"__next__", "__aiter__"}.intersection(self._details.get("special", ())):  # a generator may hold much
            self._calls.report_dropped()

    def __repr__(self) -> str:
        return f"<{self._details.get('type')} on {self._calls.lease.worker}>"

    def __reduce__(self) -> Any:
        raise UnsendableError(f"{self!r} is a handle, which cannot be copied or leave its process")


class MethodBase:
    """A method of a remote object. It can be called, timed, and passed to functions of the same session."""

    def __init__(self, calls: "Calls", target: Handle, name: str) -> None:
        self._calls = calls
        self._target = target
        self._name = name

    def __repr__(self) -> str:
        return f"<method {self._name} of {self._target!r}>"


@dataclass
class ToPickle:
    value: Any


class HandleCodec(Handles):
    """`kinds` has the class for each kind of handle."""

    def __init__(self, calls: "Calls", kinds: Mapping[str, type[Handle]]) -> None:
        self.may_pickle = False  # in this call, since it is to code that came from `Session.remote`
        self._calls: Calls = weakref.proxy(calls)
        self._reference = weakref.ref(calls)
        self._kinds = kinds

    def number_of(self, handle: Handle) -> int:
        """Returns a handle's number, or raises UnsendableError if the handle is from another connection.

        Numbers start again on each connection, so an older one would name the wrong object.
        """
        fields = handle.__dict__
        if fields["_connection"] is self._calls.connection:
            if "takes_pickles" in fields["_details"]:
                self.may_pickle = True
            return fields["_number"]
        if fields["_calls"] is not self._reference():
            raise UnsendableError(f"{handle!r} belongs to another session")
        why = f"{handle!r} is gone ({fields['_connection'].ended.detail}); get it again"
        raise UnsendableError(why, worker=self._calls.worker)

    def keeps(self, value: Any) -> bool:
        return False

    def describe(self, value: Any) -> list[Any]:
        if description := self.describe_handle(value):
            return description
        if callable(value):
            raise UnsendableError("it is a function or a class of this process; pass session.remote() of it")
        raise UnsendableError(
            f"a {type(value).__qualname__} does not travel as it is; pass numbers, strings, bytes, arrays or paths, in "
            "lists, tuples, sets or dicts, or call a function from session.remote(), whose arguments are pickled"
        )

    def resolve(self, description: list[Any]) -> Handle:
        number, details, *_ = description
        calls = self._reference()
        assert calls
        if "methods" in details:
            calls.methods[details["class"]] = frozenset(details.pop("methods"))
        return self._kinds.get(details.get("kind"), self._kinds["object"])(calls, number, details)

    def from_form(self, kind: str, parts: list[Any]) -> Any:
        from .results import from_form

        program = self._calls.program
        return from_form(kind, parts, program.class_numbered if program else lambda _: None)

    def sends_paths_and_sets(self) -> bool:
        if OWN_CODE not in self._calls.features:
            raise UnsendableError("the worker is too old for paths and sets; pass a string or a list")
        return True

    def pickle(self, value: Any, *, is_last_resort: bool) -> bytes | None:
        kind: type = value.__class__
        if isinstance(value, Handle | MethodBase) or not (self.may_pickle or type(value) is ToPickle):
            return None
        from .pickling import is_own_class, pickled

        if type(value) is ToPickle:
            return pickled(value.value, self.describe_handle)
        is_wanted = is_last_resort or is_own_class(kind) or kind.__module__ == "collections"
        return pickled(value, self.describe_handle) if is_wanted else None

    def describe_handle(self, value: Any) -> list[Any] | None:
        if isinstance(value, Handle):
            return [self.number_of(value)]
        if not isinstance(value, MethodBase):
            return None
        if OWN_CODE not in self._calls.features:
            raise UnsendableError("the worker is too old to be passed a method")
        return [self.number_of(vars(value)["_target"]), vars(value)["_name"]]
