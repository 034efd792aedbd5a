"""A board's serial port. A pseudo-terminal behind a link stands for its USB adapter."""

import os
import termios
import tty


class Board:
    def __init__(self, path):
        self.path = path
        self.plug_in()

    def plug_in(self, first_words=b""):
        self.wire, self._port = os.openpty()
        tty.setraw(self._port)
        self.say(first_words)
        self.path.symlink_to(os.ttyname(self._port))

    def unplug(self):
        self.path.unlink()
        os.close(self.wire)
        os.close(self._port)

    def say(self, text):
        os.write(self.wire, text)

    @property
    def speed(self):
        """As `termios.B9600`."""
        return termios.tcgetattr(self._port)[4]
