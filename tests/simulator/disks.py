"""Disks that can be full, and a database that can be locked. The files and SQLite are real, in a temporary folder."""

import errno
import io
import os
import sqlite3
from types import SimpleNamespace

from .world import world

_open, _connect = io.open, sqlite3.connect
_BOOT_ID = "/proc/sys/kernel/random/boot_id"


def open_file(file, mode="r", *arguments, **options):
    host = world.current and world.current.host
    if host and str(file) == _BOOT_ID:
        return io.StringIO(host.boot_id)
    is_on_its_disk = host and not isinstance(file, int) and f"/{host.name}/" in str(file)
    if is_on_its_disk and host.is_disk_full and set(mode) & set("wx"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(file))
    return _open(file, mode, *arguments, **options)


def statvfs(_path):
    free = 0 if world.current.host.is_disk_full else 10**6
    return SimpleNamespace(f_flag=0, f_frsize=4096, f_blocks=10**7, f_bavail=free, f_bfree=free, f_files=0, f_favail=0)


class Connection(sqlite3.Connection):
    def execute(self, statement, *values):
        host = world.current.host
        if statement.lstrip().startswith(("INSERT", "UPDATE", "DELETE")) and "temp." not in statement:
            if host.is_disk_full:
                raise sqlite3.OperationalError("database or disk is full")
            if host.database_locked_until > world.now:
                raise sqlite3.OperationalError("database is locked")
        return super().execute(statement, *values)


def connect(path, **options):
    return _connect(path, factory=Connection, **options)
