"""Importing PyTorch ahead of the fork, without letting anything touch the GPU."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Generator
from typing import Any

from .. import context

_seed_at_import: int | None = None


def import_ahead() -> Any:
    """None if it is not installed."""
    global _seed_at_import
    if not sys.modules.get("torch") and importlib.util.find_spec("torch"):
        _seed_at_import = importlib.import_module("torch").initial_seed()
    return sys.modules.get("torch")


@contextlib.contextmanager
def kept_off_the_gpu() -> Generator[None]:
    """For importing tvm-ffi. That imports PyTorch and calls `cuda.is_available()`, which initialises the driver."""
    torch = None
    with contextlib.suppress(ImportError):
        torch = import_ahead()
    if not (torch and torch.version.cuda):
        yield
        return
    original = torch.cuda.is_available
    torch.cuda.is_available = lambda: bool(context.settings.gpu_uuids)
    try:
        yield
    finally:
        torch.cuda.is_available = original


def seed_afresh() -> None:
    """After a fork, or every session would draw the same numbers. A seed that a preload chose is kept."""
    if _seed_at_import is not None and sys.modules["torch"].initial_seed() == _seed_at_import:
        sys.modules["torch"].default_generator.seed()
