"""Questions about objects, for workers of release 0.1.0."""

from typing import Any

from ...transport.calls import Calls

_ALWAYS_TRUE_TYPES = ("function", "builtin_function_or_method", "method", "module", "Function", "Module")


def may_define(details: dict[str, Any], special_method: str) -> bool:
    """True if an object may define this special method, on an older worker that does not list them."""
    return special_method in ("__eq__", "__ne__") or details["type"] not in _ALWAYS_TRUE_TYPES


def object_function(calls: Calls, name: str) -> Any:
    """Returns a handle to one of Python's own functions, on an older worker that lacks `fleetrpc.object.*`.

    It is reached through the builtins of one of the worker's functions.
    """
    echo = calls.call("fleetrpc.get_global_func", "fleetrpc.echo")
    evaluate = calls.call("fleetrpc.call_method", echo, "__getattribute__", "__builtins__")["eval"]
    module = "operator" if name in ("truth", "eq", "ne") else "builtins"
    return calls.call(evaluate, f"__import__({module!r}).{name}", {})
