"""Running one step of the agent on a device, through the user's own ssh. Secrets travel on standard input."""

import json
import shlex
import subprocess
from pathlib import Path
from typing import Any

from ...common.errors import FleetError, UnreachableError
from ...common.files.archive import write_archive
from ...common.files.entries import Listing
from ...common.files.local import temporary_file
from ...common.text import SHOW_BYTES
from .inventory import Host

_SSH_FAILED = 255
_BOOTSTRAP = (
    "import json, sys; sys.version_info < (3, 10) and sys.exit('fleetrpc needs Python 3.10 or later; set python');"
    "exec(json.loads(sys.stdin.buffer.readline()))"
)
# After the user's own options, since ssh keeps the first value that it is given. A small board that is
# starting its worker can take over 10 s to greet.
_OPTIONS = ("-T", "-oBatchMode=yes", "-oConnectTimeout=60", "-oServerAliveInterval=30")


def run_step(host: Host, step: str, files: Listing | None = None, **arguments: Any) -> Any:
    order = {"folder": host.folder, "systemd": host.systemd, "step": step, "arguments": arguments}
    python = "~/" + shlex.quote(host.python[2:]) if host.python.startswith("~/") else shlex.quote(host.python)
    command = ["ssh", *host.ssh_options, *_OPTIONS, "--", host.ssh, f"{python} -I -c {shlex.quote(_BOOTSTRAP)}"]
    with temporary_file() as message:
        for line in Path(__file__).with_name("agent.py").read_text(), order:
            message.write(json.dumps(line).encode() + b"\n")
        write_archive(files or [], message)
        message.seek(0)
        ssh = subprocess.run(command, stdin=message, capture_output=True, text=True, errors=SHOW_BYTES)
    if ssh.returncode:
        kind = UnreachableError if ssh.returncode == _SSH_FAILED else FleetError
        raise kind(ssh.stderr.strip().rpartition("\n")[2] or f"ssh exited with code {ssh.returncode}")
    try:
        answer = json.loads(ssh.stdout.strip().rpartition("\n")[2])
    except ValueError:
        raise FleetError(f"{host.python} gave no answer; is it Python?") from None
    if "error" in answer:
        raise FleetError(answer["error"])
    return answer["result"]
