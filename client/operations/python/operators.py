"""Arithmetic, ordering and conversions of a handle, which the worker works out."""

from collections.abc import Callable
from typing import Any, TypeVar

C = TypeVar("C", bound=type)

_BINARY = "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"
_OTHERS = "neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "int", "float", "index", "round"


def with_operators(kind: C) -> C:
    """Gives a class the special methods, each of which calls its `_operate(name, *operands)`."""

    def method(name: str, *, is_reflected: bool = False) -> Callable[..., Any]:
        def operate(self: Any, *others: Any) -> Any:
            return self._operate(name, *((*others, self) if is_reflected else (self, *others)))

        return operate

    for name in *_BINARY, "divmod", *_OTHERS, *(f"i{each}" for each in _BINARY):
        setattr(kind, f"__{name}__", method(name))
    for name in *_BINARY, "divmod":
        setattr(kind, f"__r{name}__", method(name, is_reflected=True))
    return kind
