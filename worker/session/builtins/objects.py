"""The questions that a client's handle passes on to its object."""

import operator

from ...registry import register_global_func

register_global_func("fleetrpc.object.truth", operator.truth)
register_global_func("fleetrpc.object.len", len)
register_global_func("fleetrpc.object.eq", operator.eq)
register_global_func("fleetrpc.object.ne", operator.ne)
register_global_func("fleetrpc.object.getattr", getattr)
register_global_func("fleetrpc.object.setattr", setattr)
