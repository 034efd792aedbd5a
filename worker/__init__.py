"""For code that runs on a device: the registry of global functions, and the warm-up of sessions."""

from .registry import get_global_func, list_global_func_names, register_global_func, remove_global_func
from .session_hooks import before_session

__all__ = ["before_session", "get_global_func", "list_global_func_names", "register_global_func", "remove_global_func"]
