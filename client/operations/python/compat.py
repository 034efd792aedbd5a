"""Questions about objects, for workers of release 0.1.0."""

from typing import Any

from ...transport.calls import Calls

_ALWAYS_TRUE_TYPES = ("function", "builtin_function_or_method", "method", "module", "Function", "Module")


def may_define(details: dict[str, Any], special_method: str) -> bool:
    """Such a worker does not say which special methods an object has."""
    return special_method in ("__eq__", "__ne__") or details["type"] not in _ALWAYS_TRUE_TYPES


def object_function(calls: Calls, name: str) -> Any:
    """Such a worker lacks `fleetrpc.object.*`, but Python's own functions can be reached through any of its own."""
    echo = calls.call("fleetrpc.get_global_func", "fleetrpc.echo")
    evaluate = calls.call("fleetrpc.call_method", echo, "__getattribute__", "__builtins__")["eval"]
    module = "operator" if name in ("truth", "eq", "ne") else "builtins"
    return calls.call(evaluate, f"__import__({module!r}).{name}", {})
