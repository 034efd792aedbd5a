"""A host with three GPUs, as stand-ins for NVIDIA's two libraries. cuda.c and nvml.c say what they imitate."""

import shutil
import subprocess
from pathlib import Path

from lab import program

# For code that runs in a session. Like a real library, it initialises the driver only when it first launches.
LAUNCHER = """
import ctypes
def launch(microseconds, stream=0, device=0):
    assert ctypes.CDLL("libcuda.so.1").fake_launch(microseconds, stream, device) == 0
def synchronise():
    assert ctypes.CDLL("libcuda.so.1").cuCtxSynchronize() == 0
"""


def build(folder, *flags):
    for source, library in ("cuda.c", "libcuda.so.1"), ("nvml.c", "libnvidia-ml.so.1"):
        options = "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{library}", *flags
        subprocess.run([program("cc"), *options, "-o", folder / library, Path(__file__).with_name(source)], check=True)
    return folder


class FakeGpus:
    def __init__(self, lab, libraries):
        self._lab = lab
        self.folder = Path(shutil.copytree(libraries, lab.folder / "gpus"))
        (self.folder / "nvml").touch()
        self.env = {"LD_LIBRARY_PATH": str(self.folder), "FAKE_GPUS": str(self.folder)}

    def set(self, **settings):
        for name, value in settings.items():
            (draft := self.folder / "draft").write_text(str(int(value)))
            draft.replace(self.folder / name)

    def start_worker(self, *flags, env=None, **options):
        return self._lab.start_worker("w1", *flags, env={**self.env, **(env or {})}, **options)

    def start_outsider(self):
        """A process outside the fleet that uses the session's cuda:0."""
        outsider = self._lab.python(
            LAUNCHER + "launch(1); print('using it'); __import__('time').sleep(600)", env=self.env
        )
        outsider.says("using it")
        return outsider

    def log(self):
        """What the driver was asked to do, as lines of a process's id and a word."""
        path = self.folder / "log"
        return [tuple(line.split()) for line in path.read_text().splitlines()] if path.exists() else []
