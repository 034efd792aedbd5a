"""--warm-gpu: the imports happen once, before the fork, and the GPU is opened in each process, after it."""

import sys

from ...host import nvml
from ...session_hooks import before_session
from .. import context
from . import torch_runtime
from .cuda_contexts import open_first_context


def load() -> None:
    torch_runtime.import_ahead()
    before_session(warm_gpu)


def warm_gpu() -> None:
    if context.settings.gpu_uuids:
        if not open_first_context():
            return
        nvml.library()  # opened now, since every timing reads it
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        square = torch.ones(8, 8, device="cuda")
        (square @ square).sum().item()  # starts the allocator and cuBLAS
