"""Follows a page of the manual as its reader would, on a machine of its own: a network, a /proc and a home folder.

`sh` blocks are typed, in order. A block whose paragraph ends with "as `NAME`:" is saved under that name. Other `python`
blocks are the cells of one notebook. Blocks in any other language, such as `shell`, are only to be read.
"""

import os
import re
import shlex
import sys
from pathlib import Path

from lab import REPOSITORY, need_namespace, program

BLOCK = re.compile(r"(?:as\s`(?P<name>[^`]+)`:\n\n)?^```(?P<language>\w+)\n(?P<text>.*?)^```", re.DOTALL | re.MULTILINE)
TRACKER_IN_THE_BACKGROUND = re.compile(r"^fleetrpc tracker.*&$", re.MULTILINE)
AWAIT_TRACKER = "until (: </dev/tcp/127.0.0.1/9190) 2>/dev/null; do kill -0 $!; sleep 0.05; done"
OWN_MACHINE = "unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"


def steps_of(page):
    steps, cells = [], []
    for block in BLOCK.finditer((REPOSITORY / page).read_text()):
        if block["name"]:
            steps.append(f"printf %s {shlex.quote(block['text'])} > {block['name']}")
        elif block["language"] == "sh":
            steps.append(block["text"])
        elif block["language"] == "python":
            cells.append(block["text"])
    return [*steps, f"python -c {shlex.quote(''.join(cells))}"] if cells else steps


def follow(lab, page, *, before=(), under=(), needs=()):
    """Gives all that the reader sees. `before` has the commands that set up what the page takes for granted."""
    need_namespace("net")
    folders = [Path(sys.executable).parent, *(Path(program(name)).parent for name in ("ip", *needs))]
    home = lab.folder / "home"
    home.mkdir()
    (home / "examples").symlink_to(REPOSITORY / "examples")
    script = "\n".join(["set -e", "ip link set lo up", *before, *steps_of(page)])
    script = TRACKER_IN_THE_BACKGROUND.sub(lambda line: f"{line[0]}\n{AWAIT_TRACKER}", script)
    environment = {
        "HOME": home,
        "PATH": os.pathsep.join([*map(str, folders), os.environ["PATH"]]),
        "RUSTUP_HOME": os.environ.get("RUSTUP_HOME", Path.home() / ".rustup"),
    }
    alone = "env", "--ignore-environment", *(f"{name}={value}" for name, value in environment.items())
    reader = lab.spawn(*under, *OWN_MACHINE, *alone, "bash", "-c", script, cwd=home)
    assert reader.wait() == 0, reader.out + reader.err
    assert "Traceback" not in reader.err, reader.err
    return reader.out + reader.err


def a_fleet(key):
    return "fleetrpc tracker &", f"fleetrpc worker --tracker 127.0.0.1:9190 --key {key} &"


def readme_program(lab):
    """The README's Python, for the lab's tracker."""
    (block,) = (each for each in BLOCK.finditer((REPOSITORY / "README.md").read_text()) if each["language"] == "python")
    return block["text"].replace("127.0.0.1:9190", lab.address)
