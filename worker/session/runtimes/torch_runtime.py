"""Importing PyTorch ahead of the fork, without letting anything touch the GPU."""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Generator
from typing import Any

from .. import context

_seed_at_import: int | None = None


def import_ahead() -> Any:
    """Import PyTorch and return it, or None if it is not installed."""
    if not sys.modules.get("torch") and importlib.util.find_spec("torch"):
        importlib.import_module("torch")
    return sys.modules.get("torch")


@contextlib.contextmanager
def noting_first_seed() -> Generator[None]:
    """Whoever imports PyTorch in here, its seed is noted before they can choose another."""
    sys.meta_path.insert(0, finder := _NotingFinder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _NotingFinder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch" or not (spec := importlib.machinery.PathFinder.find_spec(name, path)) or not spec.origin:
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def run_and_note(module: Any) -> None:
            global _seed_at_import
            run(module)
            _seed_at_import = sys.modules["torch"].initial_seed()

        loader.exec_module = run_and_note
        return spec


@contextlib.contextmanager
def kept_off_the_gpu() -> Generator[None]:
    """Keep `torch.cuda.is_available()` from initialising the driver while the block runs.

    Importing tvm-ffi imports PyTorch and calls that function.
    """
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
    """Give PyTorch a new seed after a fork, or every session would draw the same numbers.

    A seed that a preload chose is kept.
    """
    if _seed_at_import is not None and sys.modules["torch"].initial_seed() == _seed_at_import:
        sys.modules["torch"].default_generator.seed()
