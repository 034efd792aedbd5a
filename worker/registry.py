"""Global functions by name. Each session is a process, so its changes end with it."""

import contextlib
from collections.abc import Callable, Generator, MutableMapping
from typing import Any, Literal, TypeVar, overload

from ..common.errors import ConfigError, FunctionNotFoundError
from ..common.suggestions import suggest

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

functions: MutableMapping[str, Function] = {}
_replaceable: set[str] | None = None


def on_change() -> None:
    """Called when a function is registered. A session puts its own here."""


@overload
def register_global_func(name: F, /, *, override: bool = False) -> F: ...
@overload
def register_global_func(name: str, f: F, override: bool = False) -> F: ...
@overload
def register_global_func(name: str, f: None = None, override: bool = False) -> Callable[[F], F]: ...
def register_global_func(name: str | Function, f: Function | None = None, override: bool = False) -> Any:
    """Register a function under a name, by which hosts can call it. It also works as a decorator.

    Args:
        name: The name. Given only a function, that function's own name is used.
        f: The function. Without it, a decorator is returned.
        override: Replace a function that has the name.

    Raises:
        ConfigError: The name is taken, and `override` is not set.
        TypeError: `f` cannot be called.
    """
    if not isinstance(name, str):
        return register_global_func(name.__name__, name, override)

    def register(function: F) -> F:
        if not callable(function):
            raise TypeError(f"cannot register {name!r}: {type(function).__name__} is not callable")
        if name in functions and not override and name not in (_replaceable or ()):
            raise ConfigError(f"a global function is already named {name!r}; pass override=True to replace it")
        functions[name] = function
        on_change()
        if _replaceable is not None:
            _replaceable.add(name)
        return function

    return register if f is None else register(f)


@overload
def get_global_func(name: str, allow_missing: Literal[False] = False) -> Function: ...
@overload
def get_global_func(name: str, allow_missing: bool) -> Function | None: ...
def get_global_func(name: str, allow_missing: bool = False) -> Function | None:
    """The function of this name. A missing one is a FunctionNotFoundError or, with `allow_missing`, None."""
    function = functions.get(name)
    if function is None and not allow_missing:
        hint = suggest(name, functions) or "; is its file in the worker's --preload?"
        raise FunctionNotFoundError(f"no global function is named {name!r}{hint}")
    return function


def list_global_func_names() -> list[str]:
    """The names of all registered functions, in order."""
    return sorted(functions)


def remove_global_func(name: str) -> bool:
    """Remove the function of this name. Returns True if there was one. Whoever fetched it can still call it."""
    return functions.pop(name, None) is not None


@contextlib.contextmanager
def replacing(names: set[str]) -> Generator[None]:
    """Let the block register the functions in `names` again, and add those that it registers to `names`.

    This is for a module that may be loaded more than once.
    """
    global _replaceable
    _replaceable = names
    try:
        yield
    finally:
        _replaceable = None
