"""A minimal Debian with systemd, booted in QEMU with 256 MB. Its network reaches nothing but the lab's tracker.

It is emulated, since a machine that is itself virtual may have no KVM that works. Set BOARD_ARCHITECTURE=armhf for a
32-bit board. Images are kept in .images/, and built anew when their script changes.
"""

import hashlib
import os
import shutil
import socket
import subprocess

from lab import REPOSITORY, free_port, leave_out, need_namespace, program, until

ARCHITECTURE = os.environ.get("BOARD_ARCHITECTURE", "amd64")
TRACKER_HOST = "10.0.2.100"  # where the board finds the tracker, on QEMU's own imaginary network
WORKER_PORT = 9090
SLOW_SECONDS = 600

_BUILD = REPOSITORY / "tests/integration/booted/build-image"
_MACHINES = {
    "amd64": ("qemu-system-x86_64", "q35", "qemu64", "ttyS0"),
    "armhf": ("qemu-system-arm", "virt,highmem=off", "cortex-a15", "ttyAMA0"),
}


def built_image():
    folder = REPOSITORY / ".images" / ARCHITECTURE
    done = folder / hashlib.sha256(_BUILD.read_bytes()).hexdigest()
    if not done.exists():
        program("mmdebstrap")
        need_namespace("mount")
        if not subprocess.check_output([program("apt-get"), "indextargets", "Origin: Debian"]):
            leave_out("this host's apt has no lists of Debian's packages; on Debian, run `apt-get update`")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        subprocess.run(["unshare", "--mount", _BUILD, ARCHITECTURE, folder], check=True)
        done.touch()
    return folder


class VirtualBoard:
    """The lab's `ssh_config` names it `board`. Nothing that it writes reaches the image."""

    def __init__(self, lab, tracker_port):
        self.image = built_image()
        self.worker_port, self.console_port, ssh_port = free_port(), free_port(), free_port()
        self._lab = lab
        emulator, machine, cpu, console = _MACHINES[ARCHITECTURE]
        network = [
            "user,id=lab,restrict=on,ipv6=off",
            f"hostfwd=tcp:127.0.0.1:{ssh_port}-:22",
            f"hostfwd=tcp:127.0.0.1:{self.worker_port}-:{WORKER_PORT}",
            f"guestfwd=tcp:{TRACKER_HOST}:9190-cmd:{program('socat')} - TCP:127.0.0.1:{tracker_port}",
        ]
        (lab.folder / "ssh_config").write_text(
            f"Host board\n HostName 127.0.0.1\n Port {ssh_port}\n IdentityFile {self.image}/key\n IdentitiesOnly yes\n"
            f" UserKnownHostsFile {lab.folder}/known_hosts\n StrictHostKeyChecking accept-new\n LogLevel ERROR\n"
        )
        self._qemu = lab.spawn(
            *(program(emulator), "-machine", machine, "-cpu", cpu, "-accel", "tcg", "-m", 256, "-nodefaults"),
            *("-display", "none", "-serial", "chardev:console", "-monitor", "unix:monitor,server,nowait", "-snapshot"),
            *(
                "-chardev",
                f"socket,id=console,host=127.0.0.1,port={self.console_port},server=on,wait=off,logfile=console",
            ),
            *("-kernel", self.image / "kernel", "-initrd", self.image / "initrd"),
            *("-append", f"root=/dev/vda rootfstype=ext4 rw console={console} quiet mitigations=off"),
            *("-drive", f"file={self.image}/root.img,format=raw,if=virtio"),
            *("-drive", f"file={self.image}/data.img,format=raw,if=virtio"),
            *("-netdev", ",".join(network), "-device", "virtio-net-pci,netdev=lab,romfile="),
            *("-device", "virtio-rng-pci"),
        )
        until(lambda: self._qemu.poll() is not None or self._has_printed(b"login:"), "the boot", SLOW_SECONDS)
        assert self._qemu.poll() is None, self._qemu.err
        until(lambda: self._ssh("true").returncode == 0, "sshd", SLOW_SECONDS)

    def shell(self, script, stdin=""):
        """Runs it as root, and gives what it printed."""
        done = self._ssh(f"set -e; {script}", stdin)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def reboot(self):
        """Returns at once."""
        self._ssh("systemctl reboot")

    def reset(self):
        """As the reset button does. What was not yet on the disk is lost."""
        with socket.socket(socket.AF_UNIX) as monitor:
            monitor.connect(str(self._lab.folder / "monitor"))
            monitor.sendall(b"system_reset\n")
            heard = b""
            while heard.count(b"(qemu)") < 2:  # its prompt, before the command and after it
                heard += monitor.recv(4096)

    def _has_printed(self, text):
        return (log := self._lab.folder / "console").exists() and text in log.read_bytes()

    def _ssh(self, command, stdin=""):
        ssh = program("ssh"), "-F", self._lab.folder / "ssh_config", "-oBatchMode=yes", "root@board", command
        return subprocess.run(ssh, input=stdin, capture_output=True, text=True, timeout=SLOW_SECONDS)
