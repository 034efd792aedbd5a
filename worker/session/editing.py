"""Makes the host's changes to an object in the worker's own. `client/python/parts.py` finds them."""

# The objects here can be of any type.
# pyright: reportUnknownArgumentType=false, reportUnknownVariableType=false
# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false

import collections
from typing import Any


def edit(target: Any, edits: list[tuple[Any, ...]]) -> None:
    """Apply the host's edits to the worker's copy of an object.

    They go through the base class, since the object's own class has already done its part on the host.
    """
    kind: Any = type(target)
    base: Any = next((each for each in (collections.OrderedDict, dict, list) if issubclass(kind, each)), kind)
    for each in edits:
        match each:
            case "set attribute", name, value:
                vars(target)[name] = value
            case "delete attribute", name:
                vars(target).pop(name, None)
            case "set field", name, value:
                setattr(target, name, value)
            case "set item", key, value:
                base.__setitem__(target, key, value)
            case "delete item", key:
                base.pop(target, key, None)
            case "extend", items:
                list.extend(target, items)
            case "refill", items:
                list.__setitem__(target, slice(None), items)
            case "members", added, removed:
                set.difference_update(target, removed)
                set.update(target, added)
            case "copy", tensor:
                target.detach().copy_(tensor)
            case _:
                raise ValueError(f"this worker does not know the edit {each[0]!r}")
