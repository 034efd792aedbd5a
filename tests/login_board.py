"""A program that plays a board whose console has a login and a real shell: login_board.py PORT

PORT becomes a link to its serial port. It boots anew on SIGUSR1. The user is root, and the password is `secret`.
"""

import contextlib
import os
import pty
import select
import signal
import sys
import tty

_SYSTEM = """
echo Booting
while printf 'board login: '; read user; do
    [ -n "$user" ] || continue
    printf 'Password: '; read word
    if [ "$user $word" = "root secret" ]; then PS1='board# ' bash --norc --noediting; else echo Login incorrect; fi
done
"""


def boot():
    pid, terminal = pty.fork()
    if not pid:
        os.execvp("sh", ["sh", "-c", _SYSTEM])
    return terminal


def main():
    wire, port = os.openpty()
    tty.setraw(port)
    woken, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGUSR1, lambda *_: None)
    terminal = boot()
    os.symlink(os.ttyname(port), sys.argv[1])
    while True:
        source = select.select([woken, wire, terminal], [], [])[0][0]
        data = os.read(source, 4096)
        if source == woken:
            os.close(terminal)
            terminal = boot()
        else:
            with contextlib.suppress(OSError):
                os.write(terminal if source == wire else wire, data)


if __name__ == "__main__":
    main()
