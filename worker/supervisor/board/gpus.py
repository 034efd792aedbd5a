"""Checks the GPUs against the worker's flags, when it starts."""

from ....common.errors import ConfigError
from ...host import nvml
from ...host.hardware import Gpu, GpuDriverError, list_gpus
from ...settings import WorkerSettings


def find_gpus(settings: WorkerSettings) -> tuple[list[Gpu], str]:
    """Returns the GPUs that sessions will see, and a warning or "". A flag that cannot work stops the worker."""
    try:
        gpus = list_gpus()
    except GpuDriverError as error:
        if settings.exclusive_gpu:
            raise
        return [], f"it has no GPU, since {error}"
    if settings.exclusive_gpu and not (gpus and nvml.library()):
        raise ConfigError("--exclusive-gpu needs an NVIDIA GPU, and fleetrpc[gpu] to see who uses it")
    if settings.warm_gpu and not gpus:
        return gpus, "--warm-gpu: the CUDA driver lists no GPU, so only PyTorch is prepared"
    if settings.warm_gpu and gpus[0].admits_one_process:
        why = "the GPU is in EXCLUSIVE_PROCESS mode, where a warm session would lock commands and jobs out"
        return gpus, f"--warm-gpu: {why}, so only PyTorch is prepared"
    return gpus, ""
