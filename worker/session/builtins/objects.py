"""What a client's handle passes on to its object."""

import operator
from pathlib import PurePath
from typing import Any

from ....common.wire.forms import Form
from ...registry import register_global_func
from .. import context
from ..coroutines import finish

register_global_func("fleetrpc.object.truth", operator.truth)
register_global_func("fleetrpc.object.len", len)
register_global_func("fleetrpc.object.eq", operator.eq)
register_global_func("fleetrpc.object.ne", operator.ne)
register_global_func("fleetrpc.object.getattr", getattr)
register_global_func("fleetrpc.object.setattr", setattr)
register_global_func("fleetrpc.object.contains", operator.contains)

_CONVERSIONS: dict[str, Any] = {each.__name__: each for each in (int, float, round, divmod, format)}
Index = tuple[str, Any]  # its kind, since slices and `...` are no values, and its parts


@register_global_func("fleetrpc.object.getitem")
def get_item(target: Any, index: Index) -> Any:
    return target[_index(index)]


@register_global_func("fleetrpc.object.setitem")
def set_item(target: Any, index: Index, value: Any) -> None:
    target[_index(index)] = value


def _index(index: Index) -> Any:
    match index:
        case "slice", parts:
            return slice(*parts)
        case "tuple", parts:
            return tuple(map(_index, parts))
        case "ellipsis", _:
            return ...
        case _, value:
            return value


@register_global_func("fleetrpc.object.iter")
def iterate(target: Any) -> Any:
    return aiter(target) if hasattr(target.__class__, "__aiter__") else iter(target)


@register_global_func("fleetrpc.object.next")
def next_item(iterator: Any) -> list[Any]:
    """The item in a list, which is empty at the end."""
    is_item, value = advance(iterator)
    return [value] if is_item else []


@register_global_func("fleetrpc.object.advance")
def advance(iterator: Any) -> tuple[bool, Any]:
    """Advance an iterator. Returns True and the next item, or at the end False and the generator's result."""

    async def advance_async() -> tuple[bool, Any]:
        try:
            return True, await anext(iterator)
        except StopAsyncIteration:
            return False, None

    if hasattr(iterator.__class__, "__anext__"):
        return finish(advance_async())
    try:
        return True, next(iterator)
    except StopIteration as end:
        return False, end.value


@register_global_func("fleetrpc.object.operate")
def operate(name: str, *operands: Any) -> Any:
    """Apply the function of this name in `operator`, or the Python conversion of this name, to the operands."""
    if name == "complex":  # a complex number cannot be sent, so its two parts are
        return (number := complex(*operands)).real, number.imag
    return (_CONVERSIONS.get(name) or getattr(operator, f"__{name}__"))(*operands)


@register_global_func("fleetrpc.object.get")
def as_plain_data(value: Any, _path: PurePath | None = None) -> Any:
    """Returns a value as plain data. The client passes a dummy `_path`, so that paths and sets come back as values."""
    from ..fetching import PlainData

    fetcher = PlainData(context.handles.number_of_class if context.handles.sends_forms else None)
    data = fetcher.fetch(value)
    return Form("incomplete", data, fetcher.left_out) if fetcher.left_out and context.handles.sends_forms else data


@register_global_func("fleetrpc.object.call_and_copy")
def call_and_copy(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from ..fetching import TrueCopy

    return TrueCopy(context.handles.number_of_class).fetch(finish(function(*args, **kwargs)))


@register_global_func("fleetrpc.object.show")
def show(value: Any) -> dict[str, Any]:
    from ..showing import appearance_of

    return appearance_of(value)
