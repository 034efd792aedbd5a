"""What the user's functions and classes are, and which variables they use.

A **definition** is a function, a class or a module of the user's own, or one of their functions under a library's
decorator. A **variable** is a name in an **owner**: a module's globals, a class, a function or a closure's cell.
"""

# The objects here can be of any type.
# pyright: reportUnknownArgumentType=false, reportUnknownVariableType=false
# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false

import abc
import dis
import enum
import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, cast

from ..transport.own_modules import own_modules

Globals = dict[str, Any]

MISSING: Any = object()  # the value of a variable that is not set
_CLASS_SCOPE = "__classdict__"
CACHED_FUNCTION = type(functools.cache(len))
_HEAP_TYPE = 1 << 9
_GLOBAL_OPERATIONS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_SET_BY_IMPORT = {"__builtins__", "__loader__", "__name__", "__package__", "__spec__"}


def is_definition(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return _is_own_module_name(getattr(value, "__name__", ""))
    if isinstance(value, type):
        return bool(value.__flags__ & _HEAP_TYPE) and _is_own_module_name(value.__module__)
    if is_own_function(value):
        return True
    inner = decorated_function(value)
    return bool(inner) and (type(value) is CACHED_FUNCTION or find(inner.__globals__, inner.__qualname__) is value)


def is_own_function(value: Any) -> bool:
    """True for a function of the user's own. Its globals decide, since a decorator may copy `__module__`."""
    if type(value) is not FunctionType:
        return False
    module = value.__globals__.get("__name__", "")
    return _is_own_module_name(module) and not module.startswith("namedtuple_")


def _is_own_module_name(name: Any) -> bool:
    """Code that `exec` has run, or that was loaded from a path, belongs to no module that could be imported."""
    return isinstance(name, str) and (name == "__main__" or name not in sys.modules or name in own_modules())


def decorated_function(value: Any) -> FunctionType | None:
    """The user's function inside what a library's decorator has made of it."""
    return next((each for _, each in _functions_inside(value)), None)


def way_to_decorated_function(value: Any) -> tuple[str, ...]:
    return next(way for way, _ in _functions_inside(value))


def _functions_inside(value: Any, way: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], FunctionType]]:
    is_wrapper = callable(value) or type(value) is functools.cached_property
    if not is_wrapper or isinstance(value, type | staticmethod) or is_single_dispatch(value):
        return
    if _is_own_module_name(type(value).__module__):  # an object of the user's own class is data
        return
    for name, inner in list(getattr(value, "__dict__", {}).items()):
        if is_own_function(inner):
            yield (*way, name), inner
        elif name == "__wrapped__":
            yield from _functions_inside(inner, (*way, name))


def is_single_dispatch(value: Any) -> bool:
    return (
        type(value) is FunctionType and value.__globals__.get("__name__") == "functools" and "registry" in vars(value)
    )


def find(namespace: Globals, qualified_name: str) -> Any:
    """What has that name in a module now, or MISSING. It runs nobody's code."""
    first, *rest = qualified_name.split(".")
    found = namespace.get(first, MISSING)
    for name in rest:
        found = vars(found).get(name, MISSING) if isinstance(found, type) else MISSING
    return found


def read(owner: Any, name: str) -> Any:
    if type(owner) is dict:
        return cast(Globals, owner).get(name, MISSING)
    if isinstance(owner, type):
        return vars(owner).get(name, MISSING)
    try:
        return owner.cell_contents if type(owner) is CellType else getattr(owner, name)
    except (ValueError, AttributeError):
        return MISSING


def count_of_names(owner: Any) -> int:
    return len(cast(Globals, owner) if type(owner) is dict else vars(owner))


def names_of_function(function: FunctionType) -> list[str]:
    """Returns the names of a function's own variables: its code, its defaults and its attributes."""
    defaults = [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
    return ["__code__", *defaults, *vars(function)]


def names_of_module(namespace: Globals) -> list[str]:
    return [name for name in list(namespace) if not name.startswith("__")]


def cells_of(function: FunctionType) -> dict[str, CellType]:
    """Returns a function's closure cells by name, except the one that `class_scope_of` reads."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if name != _CLASS_SCOPE}


def class_scope_of(function: FunctionType) -> dict[str, Any]:
    """What a lazy annotation uses of its class's own dict, which changes even while the class is being pickled."""
    code, cells = function.__code__, function.__closure__ or ()
    scope = cells[code.co_freevars.index(_CLASS_SCOPE)].cell_contents
    used = (name for each in all_code(code) for name in (*each.co_names, *each.co_freevars))
    return {name: scope[name] for name in used if name in scope}


def names_of_class(kind: type) -> list[str]:
    """Returns the names of a class's methods and variables, except what Python or a library's metaclass put there."""
    is_ordinary = type(kind) in (type, abc.ABCMeta) or is_definition(type(kind))

    def is_the_users(name: str, value: Any) -> bool:
        if is_method(value):
            return True
        if name == "_abc_impl" or (name.startswith("_") and name.endswith("_")) or issubclass(kind, enum.Enum):
            return False
        if is_definition(value) or is_definition(type(value)):
            return True
        if hasattr(type(value), "__get__"):
            return type(value) is FunctionType
        return is_ordinary or isinstance(value, int | float | str | None)

    return [name for name, value in vars(kind).items() if is_the_users(name, value)]


def is_method(value: Any) -> bool:
    """True for a function of the user's own, also as a property or a static or class method."""
    if isinstance(value, property):
        return is_own_function(value.fget)
    if isinstance(value, staticmethod | classmethod):
        inner: Any = cast(Any, value).__func__
        return is_own_function(inner) or bool(decorated_function(inner))
    return is_own_function(value)


def all_code(code: CodeType) -> Iterator[CodeType]:
    """Yields a code object, and those of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from all_code(constant)


@functools.lru_cache(4096)
def globals_used_by(code: CodeType) -> tuple[str, ...]:
    """Returns the names of the globals that the code reads or sets.

    Those that it only sets count too, since sending one later, for another function, would undo what it has set.
    """
    steps = (step for each in all_code(code) for step in dis.get_instructions(each))
    names = dict.fromkeys(step.argval for step in steps if step.opname in _GLOBAL_OPERATIONS)
    return tuple(name for name in names if name not in _SET_BY_IMPORT)


@functools.lru_cache(4096)
def imports_of(code: CodeType, package: str | None) -> tuple[str, ...]:
    """Returns every module that the code's `import` statements may load, and the packages above each."""
    found: dict[str, None] = {}
    for each in all_code(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME" and (package or not level.argval):
                try:
                    parts = importlib.util.resolve_name("." * level.argval + step.argval, package).split(".")
                except ImportError:  # it climbs out of its package
                    continue
                found |= dict.fromkeys(".".join(parts[: count + 1]) for count in range(len(parts)))
                found |= dict.fromkeys(".".join([*parts, member]) for member in members.argval or ())
    return tuple(found)


def submodules_used_by(function: FunctionType) -> list[ModuleType]:
    """Returns the submodules that a function reaches as attributes of a package.

    A function that calls `concurrent.futures.wait` refers only to `concurrent`, and importing that would not import
    `concurrent.futures`.
    """
    values = [function.__globals__.get(name) for name in globals_used_by(function.__code__)]
    values += [read(cell, "") for cell in function.__closure__ or ()]
    found = [each for each in values if isinstance(each, ModuleType) and not is_definition(each)]
    count = len(found)
    attributes = {name for code in all_code(function.__code__) for name in code.co_names}
    for package in found:  # the loop adds to this list, and so visits the submodules too
        inside = (sys.modules.get(f"{package.__name__}.{name}") for name in attributes)
        found += [each for each in inside if each and each not in found]
    return found[count:]


def looks_up_globals_by_name(function: FunctionType) -> bool:
    """True if it calls `globals()`, or finds its own module in `sys.modules`."""
    names = {name for code in all_code(function.__code__) for name in code.co_names}
    return "globals" in globals_used_by(function.__code__) or {"sys", "modules", "__name__"} <= names


def hooks_that_have_done_their_work(kind: type) -> list[tuple[type, str]]:
    """The user's methods that ran when this class was made, and that must not run again when the worker makes it.

    What they did to the class and to the program's variables, such as filling a registry, is sent with those. One that
    uses a library is left to run, since it may register the class there.
    """
    places = [(base, "__init_subclass__") for base in kind.__mro__[1:]]
    places += [(meta, name) for meta in inspect.getmro(type(kind)) for name in ("__prepare__", "__new__", "__init__")]
    hooks = ((owner, name, vars(owner).get(name)) for owner, name in places)
    return [(owner, name) for owner, name, hook in hooks if is_method(hook) and not _uses_library(hook)]


def _uses_library(method: Any) -> bool:
    function: FunctionType = getattr(method, "__func__", method)
    values = [function.__globals__.get(name) for name in globals_used_by(function.__code__)]
    used = [each for each in values if callable(each) or isinstance(each, ModuleType)]
    modules = [each.__name__ if isinstance(each, ModuleType) else getattr(each, "__module__", None) for each in used]
    tops = [name.partition(".")[0] for name in [*filter(None, modules), *imports_of(function.__code__, None)]]
    return any(
        top not in sys.stdlib_module_names and top in sys.modules and not _is_own_module_name(top) for top in tops
    )
