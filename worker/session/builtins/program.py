"""Calls into the host's own program. Their arguments are those of `ProgramCopy.load`."""

from typing import Any

from ...registry import get_global_func, register_global_func
from .. import context, sent_modules

register_global_func("fleetrpc.program.import", sent_modules.import_sent)


@register_global_func("fleetrpc.program.update")
def update(edited: list[int], *pickled: Any) -> list[int]:
    """Load the host's changes to the user's program.

    If some of the objects that they edit are out of use, it loads nothing and returns their numbers.
    """
    if not (out_of_use := context.handles.program.out_of_use(edited)):
        context.handles.program.load(*pickled)
    return out_of_use


@register_global_func("fleetrpc.program.call")
def call(*pickled: Any) -> Any:
    context.handles.returns_paths_and_sets = True
    target, args, kwargs = context.handles.program.load(*pickled)
    return (get_global_func(target) if type(target) is str else target)(*args, **kwargs)
