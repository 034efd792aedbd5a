"""One update of a worker's program: new definitions, and variables that are new to it or have changed.

A definition is pickled as an empty shell, whose state is the assignments to all the variables that it uses. Those
values may hold further definitions, so one pass finds everything. The ledger changes only once the worker has it all.
"""

# The objects here can be of any type.
# pyright: reportUnknownArgumentType=false, reportUnknownVariableType=false
# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false

import linecache
import sys
import threading
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, ModuleType
from typing import Any

from ...common.errors import UnsendableError
from . import inspection
from .changes import HostChanges
from .inspection import MISSING, Globals
from .ledger import Ledger, Owner, Part, Variable
from .modules import SentModules
from .parts import Edit, PartState, parts_of, state_of
from .pickler import CONTAINERS, DescribeHandle, ProgramPickler, Step, explaining_failures
from .sources import is_own_but_not_imported

_NAMES_OF_FUNCTION = "__name__", "__qualname__", "__module__", "__doc__"
_LARGE_ITEMS = 20_000
_LOCKS = type(threading.Lock()), type(threading.RLock())  # the worker's import makes one that serves as well


class _Later:
    """Pickles as what `reduce` gives when its turn comes."""

    def __init__(self, reduce: Callable[[], tuple[Any, ...]]) -> None:
        self.reduce = reduce


class Update(ProgramPickler):
    def __init__(
        self, describe_handle: DescribeHandle, ledger: Ledger, modules: SentModules, changes: HostChanges
    ) -> None:
        super().__init__(describe_handle)
        self.warnings: list[str] = []
        self._ledger = ledger
        self._modules = modules
        self._changes = changes
        self._owners: dict[int, tuple[Any, Owner, Any]] = {}  # new ones, with their subject and what is pickled for it
        self._counts: dict[Owner, int] = {}
        self._variables: dict[tuple[Owner, str], Variable] = {}
        self._new_parts: dict[int, Part] = {}
        self._edits: dict[Part, list[Edit]] = {}
        self._states: dict[Part, PartState] = {}  # of the parts that are edited

    def write(self, definitions: list[Any]) -> None:
        """Writes two pickles: the update itself, and the objects in it that the worker is to keep, by number."""
        try:
            with explaining_failures():
                self.dump([definitions, *self._steps_for(self._changes)])
                self.dump({owner.number: pickled for _, owner, pickled in self._owners.values()} | self._note_parts())
        finally:
            self.clear_memo()  # it refers back to this pickler, in a cycle that Python 3.10 cannot collect

    def _steps_for(self, changes: HostChanges) -> list[_Later]:
        self._edits = changes.edits_to_make()
        for variable in {each for part in self._edits for each in part.holders} - changes.replaced:
            self._find_parts(self._note(variable.owner, variable.name, variable.value))
        alive = [each for each in changes.replaced if each.owner.get() is not None]
        replaced = sorted(alive, key=lambda each: (each.owner.number, each.name))
        assignments = [self._assignment(each.owner.get(), each.name, is_needed=True) for each in replaced]
        edits = [_Later(lambda part=part: (Step("edit"), (part, self._edits[part]))) for part in self._edits]
        return [*assignments, *edits, *map(self._contents_later, changes.grown)]

    def _note_parts(self) -> dict[int, Any]:
        """Notes the state of each part that is new or edited, and returns the new ones by their numbers."""
        new: dict[int, Any] = {}
        for variable in self._variables.values():
            for identity, subject in (parts := variable.parts or {}).items():
                known = self._ledger.parts.get(identity)
                if known in self._edits:
                    self._states[known] = state_of(subject, parts, self._describe_handle)
                elif identity not in self._new_parts and not self._changes.number_of_part(subject):
                    part = Part(next(self._ledger.numbers), state_of(subject, parts, self._describe_handle))
                    self._new_parts[identity] = part
                    new[part.number] = subject
        return new

    @property
    def edited(self) -> list[Part]:
        return list(self._edits)

    def commit(self) -> None:
        """Note in the ledger that the worker has received this update."""
        for subject, owner, _ in self._owners.values():
            self._ledger.add_owner(subject, owner)
        for owner, count in self._counts.items():
            owner.count_of_names = count
        for part, state in self._states.items():
            part.state = state
        self._ledger.record(list(self._variables.values()), self._new_parts)

    def stand_in_for(self, value: Any) -> tuple[Any, ...] | None:
        if type(value) in (Owner, Part):
            return "kept", value.number
        number = self._ledger.number_of_definition(value) or self._changes.number_of_part(value)
        return ("kept", number) if number else None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _Later:
            return value.reduce()
        if not inspection.is_definition(value):
            return super().reducer_override(value)
        if isinstance(value, ModuleType):
            return _filled(Step("same"), (self._pickled(vars(value)),), self._contents_later(vars(value)))
        owner = self._add_owner(value, value)
        if inspection.is_own_function(value):
            return self._reduce_function(value)
        if isinstance(value, type):
            return self._reduce_class(value, owner)
        return self._reduce_wrapper(value)

    # Definitions.

    def _reduce_function(self, function: FunctionType) -> tuple[Any, ...]:
        """Tell pickle how the worker makes this function.

        A function that the worker has already made by an import is sent too, since its file, defaults or closure may
        have changed.
        """
        own = inspection.cells_of(function)
        class_scope = _Later(lambda: (Step("cell"), (inspection.class_scope_of(function),)))
        cells = [self._pickled(own[name]) if name in own else class_scope for name in function.__code__.co_freevars]
        names = {name: getattr(function, name) for name in _NAMES_OF_FUNCTION}
        arguments = function.__code__, self._pickled(function.__globals__), cells, names
        return _filled(Step("function"), arguments, self._contents_later(function))

    def _reduce_class(self, kind: type, owner: Owner) -> tuple[Any, ...]:
        namespace: Globals = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        contents = self._contents_later(kind)
        if inspection.find(namespace, kind.__qualname__) is kind and self._modules.is_imported(namespace):
            owner.is_imported = True
            return _filled(Step("find"), (self._pickled(namespace), kind.__qualname__), [kind.__bases__, contents])
        make, arguments, state, _, _, set_state = self.reduce_as_usual(kind)
        arguments = inspection.hooks_that_have_done_their_work(kind), make, arguments
        return Step("without_hooks"), arguments, (set_state, state, contents), None, None, Step("fill_class")

    def _reduce_wrapper(self, wrapper: Any) -> Any:
        """What a library's decorator has made of a function. If the worker's import has made one too, that is used."""
        function = inspection.decorated_function(wrapper)
        assert function
        namespace, name = function.__globals__, function.__qualname__
        first_line = linecache.getline(function.__code__.co_filename, function.__code__.co_firstlineno)
        is_at_home = inspection.find(namespace, name) is wrapper
        if is_at_home and first_line.lstrip().startswith("@") and self._modules.is_imported(namespace):
            if not self._owner(function):
                inner = _Later(lambda: (Step("follow"), (wrapper, inspection.way_to_decorated_function(wrapper))))
                self._add_owner(function, inner).is_imported = True
            contents = self._contents_later(function)
            return _filled(Step("find"), (self._pickled(namespace), name), contents)
        return super().reducer_override(wrapper)

    def _contents_of(self, subject: Any) -> list[Any]:
        """The assignments that an owner needs, and the modules that must be imported for it."""
        owner = self._owner(subject)
        assert owner
        self._counts[owner] = inspection.count_of_names(subject)
        if isinstance(subject, type):
            contents = self._assignments(subject, inspection.names_of_class(subject), is_needed=True)
            return contents + self._home_of(subject, getattr(sys.modules.get(subject.__module__), "__dict__", {}))
        if not isinstance(subject, FunctionType):
            return self._assignments(subject, inspection.names_of_module(subject), is_needed=False)
        code, namespace = subject.__code__, subject.__globals__
        used = list(inspection.globals_used_by(code))
        contents = self._assignments(subject, inspection.names_of_function(subject), is_needed=True)
        contents += self._assignments(namespace, used, is_needed=True)
        # An imported function has cells of its own, which only its decorator shares.
        for cell in () if owner.is_imported else inspection.cells_of(subject).values():
            contents += self._assignments(cell, [""], is_needed=True)
        contents += self._home_of(subject, namespace)
        if inspection.looks_up_globals_by_name(subject) and not self._modules.is_imported(namespace):
            self.warnings.append(
                f"{subject.__qualname__} looks at all globals, but only those that code names are sent"
            )
        for name in inspection.imports_of(code, namespace.get("__package__")):
            if is_own_but_not_imported(name):
                self._modules.send(name, and_import=False)
            elif name in sys.modules and inspection.is_definition(sys.modules[name]):
                contents.append(sys.modules[name])
        return contents + inspection.submodules_used_by(subject)

    def _home_of(self, definition: Any, namespace: Globals) -> list[Any]:
        """Returns the assignment that puts a definition under its own name in its module, if the host has it there.

        `multiprocessing` and `torch.save` look for it by that name on the worker.
        """
        found = namespace.get(definition.__qualname__)
        is_at_home = found is definition or inspection.decorated_function(found) is definition
        return self._assignments(namespace, [definition.__qualname__], is_needed=False) if is_at_home else []

    # Owners and their variables.

    def _owner(self, subject: Any) -> Owner | None:
        new = self._owners.get(id(subject))
        return new[1] if new else self._ledger.owner_of(subject)

    def _add_owner(self, subject: Any, pickled: Any) -> Owner:
        if id(subject) not in self._owners:
            self._owners[id(subject)] = subject, Owner.of(subject, next(self._ledger.numbers)), pickled
        return self._owners[id(subject)][1]

    def _pickled(self, subject: Any) -> Any:
        """What stands for an owner in the pickle. Globals and cells become owners here."""
        if owner := self._ledger.owner_of(subject):
            return owner
        if id(subject) not in self._owners:
            if type(subject) is CellType:
                self._add_owner(subject, _Later(lambda: (Step("cell"), ())))
            else:
                is_imported = self._modules.is_imported(subject)
                name, package = subject.get("__name__", ""), subject.get("__package__")
                is_module = getattr(sys.modules.get(name), "__dict__", None) is subject
                arguments = (name,) if is_imported else (name, package, is_module)
                step = Step("imported_module" if is_imported else "empty_module")
                self._add_owner(subject, _Later(lambda: (step, arguments))).is_imported = is_imported
        return self._owners[id(subject)][2]

    def _assignments(self, subject: Any, names: Iterable[str], *, is_needed: bool) -> list[Any]:
        """Returns an assignment for each of these variables of `subject` that the worker does not have yet."""
        self._pickled(subject)
        owner = self._owner(subject)
        assert owner
        new = [name for name in names if (owner, name) not in self._variables and not _is_sent(owner, name, is_needed)]
        return [self._assignment(subject, name, is_needed=is_needed) for name in new]

    def _assignment(self, subject: Any, name: str, *, is_needed: bool) -> _Later:
        def reduce() -> tuple[Any, ...]:
            owner = self._owner(subject)
            assert owner
            if (owner, name) in self._variables:  # it was reached another way meanwhile
                return tuple, ()
            value = inspection.read(subject, name)
            variable = self._note(owner, name, value)
            if value is MISSING or (owner.is_imported and _is_left_to_the_import(subject, name, value)):
                return tuple, ()
            try:
                self._find_parts(variable)
            except UnsendableError as error:
                self._leave_out(subject, variable, error, is_needed=is_needed)
                return tuple, ()
            return Step("assign"), (self._pickled(subject), name, value)

        return _Later(reduce)

    def _note(self, owner: Owner, name: str, value: Any) -> Variable:
        variable = self._variables[owner, name] = Variable(owner, name, value, None)
        return variable

    def _find_parts(self, variable: Variable) -> None:
        variable.parts = parts_of(variable.value, self._describe_handle)
        containers = (each for each in variable.parts.values() if type(each) in CONTAINERS)
        variable.is_large = len(variable.parts) + sum(map(len, containers)) > _LARGE_ITEMS

    def _leave_out(self, subject: Any, variable: Variable, error: UnsendableError, *, is_needed: bool) -> None:
        what = describe(subject, variable.name)
        if variable.owner.is_imported:
            if type(variable.value) not in _LOCKS:
                self.warnings.append(f"{what} is not sent, so the worker uses what its import has made: {error}")
        elif not is_needed:
            self.warnings.append(f"{what} is not sent, so the worker lacks it: {error}")
        else:
            module = subject.get("__name__") if type(subject) is dict else None
            if why := self._modules.why_not_imported.get(module or ""):
                advice = f"the worker would make its own by importing {module}, but cannot: {why}"
            else:
                advice = "make it inside the function, or in a module of your own, which the worker then imports"
            raise UnsendableError(f"{what} cannot be sent: {error}; {advice}") from None

    def _contents_later(self, subject: Any) -> _Later:
        return _Later(lambda: (list, (self._contents_of(subject),)))


def _filled(make: Step, arguments: tuple[Any, ...], contents: Any) -> tuple[Any, ...]:
    """Returns a reduction for pickle that makes an empty object and then fills it.

    Unpickling the contents carries out their assignments, so the last step has nothing left to set.
    """
    return make, arguments, contents, None, None, Step("same")


def _is_sent(owner: Owner, name: str, is_needed: bool) -> bool:
    """A value that could not be sent is tried again for each definition that needs it."""
    variable = owner.variables.get(name)
    has_failed = variable and variable.parts is None and variable.value is not MISSING and not owner.is_imported
    return bool(variable) and not (has_failed and is_needed)


def _is_left_to_the_import(subject: Any, name: str, value: Any) -> bool:
    """True for a module's variable that the worker's own import sets, so that it is not sent.

    Those are names such as `__file__`, and libraries, which a module may import only where they are installed.
    """
    is_library = isinstance(value, ModuleType) and not inspection.is_definition(value)
    return type(subject) is dict and (name.startswith("__") or is_library)


def describe(subject: Any, name: str) -> str:
    """Names a variable for the user."""
    if type(subject) is CellType:
        return "a variable of an enclosing function"
    if type(subject) is dict:
        module: Any = inspection.read(subject, "__name__")
        return f"the global {name!r}" + ("" if module == "__main__" else f" of {module}")
    return f"{subject.__qualname__}.{name}"
