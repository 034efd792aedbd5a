"""An SFTP server on standard input and output, which runs as a command of a lease.

It speaks version 3, as OpenSSH does. It imports only the standard library, so that it starts quickly.
"""

import errno
import os
import stat
import struct
import sys
import time
from collections.abc import Iterator
from itertools import count, islice

_INIT, _VERSION, _OPEN, _CLOSE, _READ, _WRITE, _LSTAT, _FSTAT, _SETSTAT, _FSETSTAT = range(1, 11)
_OPENDIR, _READDIR, _REMOVE, _MKDIR, _RMDIR, _REALPATH, _STAT, _RENAME, _READLINK, _SYMLINK = range(11, 21)
_STATUS, _HANDLE, _DATA, _NAME, _ATTRIBUTES = range(101, 106)
_EXTENDED, _EXTENDED_REPLY = 200, 201
_OK, _END, _NO_SUCH_FILE, _DENIED, _FAILURE, _BAD_MESSAGE, _UNSUPPORTED = 0, 1, 2, 3, 4, 5, 8
_HAS_SIZE, _HAS_OWNER, _HAS_MODE, _HAS_TIMES = 1, 2, 4, 8

_STATUS_BY_ERRNO = {
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.ELOOP), _NO_SUCH_FILE),
    **dict.fromkeys((errno.EPERM, errno.EACCES), _DENIED),
}
_ACCESS = {1: os.O_RDONLY, 2: os.O_WRONLY, 3: os.O_RDWR}
_OPEN_FLAGS = {4: os.O_APPEND, 8: os.O_CREAT, 16: os.O_TRUNC, 32: os.O_EXCL}
_EXTENSIONS = {
    b"posix-rename@openssh.com": b"1",
    b"hardlink@openssh.com": b"1",
    b"fsync@openssh.com": b"1",
    b"statvfs@openssh.com": b"2",
    b"limits@openssh.com": b"1",
    b"expand-path@openssh.com": b"1",
}
_PACKET_BYTES = 256 * 1024
_DATA_BYTES = _PACKET_BYTES - 1024
_NAMES_AT_ONCE = 100

Reply = tuple[int, bytes]


class _Fields:
    """Reads the fields of a request, in order."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._place = 0

    def number(self, code: str = "I") -> int:
        (value,) = struct.unpack_from(f">{code}", self._data, self._place)
        self._place += struct.calcsize(f">{code}")
        return value

    def text(self) -> bytes:
        return self._take(self.number())

    def attributes(self) -> dict[int, tuple[int, ...]]:
        """Returns the values of each kind that is given."""
        present = self.number()
        codes = {_HAS_SIZE: "Q", _HAS_OWNER: "II", _HAS_MODE: "I", _HAS_TIMES: "II"}
        return {kind: tuple(map(self.number, each)) for kind, each in codes.items() if present & kind}

    def _take(self, size: int) -> bytes:
        (value,) = struct.unpack_from(f"{size}s", self._data, self._place)
        self._place += size
        return value


class _Responder:
    def __init__(self) -> None:
        self._files: dict[bytes, int] = {}
        self._listings: dict[bytes, Iterator[bytes]] = {}
        self._handles = (b"%d" % number for number in count())

    def answer(self, kind: int, fields: _Fields) -> Reply:
        try:
            return self._perform(kind, fields) or _status(_OK)
        except OSError as error:
            return _status(_STATUS_BY_ERRNO.get(error.errno or 0, _FAILURE), error.strerror or "")
        except KeyError:
            return _status(_FAILURE, "there is no such handle")
        except (struct.error, ValueError, OverflowError) as error:
            return _status(_BAD_MESSAGE, str(error))

    def _perform(self, kind: int, fields: _Fields) -> Reply | None:
        """Every request begins with a path, a handle or the name of an extension."""
        first = fields.text()
        operations = {
            _OPEN: lambda: self._open(first, fields.number(), fields.attributes()),
            _CLOSE: lambda: self._close(first),
            _READ: lambda: _read(self._files[first], fields.number("Q"), fields.number()),
            _WRITE: lambda: _write(self._files[first], fields.number("Q"), fields.text()),
            _STAT: lambda: (_ATTRIBUTES, _attributes(os.stat(first))),
            _LSTAT: lambda: (_ATTRIBUTES, _attributes(os.lstat(first))),
            _FSTAT: lambda: (_ATTRIBUTES, _attributes(os.stat(self._files[first]))),
            _SETSTAT: lambda: _set_attributes(first, fields.attributes()),
            _FSETSTAT: lambda: _set_attributes(self._files[first], fields.attributes()),
            _OPENDIR: lambda: self._open_folder(first),
            _READDIR: lambda: _names([*islice(self._listings[first], _NAMES_AT_ONCE)]),
            _REMOVE: lambda: os.unlink(first),
            _MKDIR: lambda: os.mkdir(first, _mode(fields.attributes(), 0o777)),
            _RMDIR: lambda: os.rmdir(first),
            _REALPATH: lambda: _name(os.path.realpath(first)),
            _RENAME: lambda: _rename_without_replacing(first, fields.text()),
            _READLINK: lambda: _name(os.readlink(first)),
            _SYMLINK: lambda: os.symlink(first, fields.text()),  # OpenSSH's order, which reverses the draft's
            _EXTENDED: lambda: self._perform_extension(first, fields),
        }
        return operations.get(kind, _unsupported)()

    def _perform_extension(self, name: bytes, fields: _Fields) -> Reply | None:
        operations = {
            b"posix-rename@openssh.com": lambda: os.replace(fields.text(), fields.text()),
            b"hardlink@openssh.com": lambda: os.link(fields.text(), fields.text()),
            b"fsync@openssh.com": lambda: os.fsync(self._files[fields.text()]),
            b"statvfs@openssh.com": lambda: _describe_disk(os.statvfs(fields.text())),
            b"limits@openssh.com": lambda: _numbers(_PACKET_BYTES, _DATA_BYTES, _DATA_BYTES, 0),
            b"expand-path@openssh.com": lambda: _name(os.path.realpath(os.path.expanduser(fields.text()))),
        }
        return operations.get(name, _unsupported)()

    def _open(self, path: bytes, wanted: int, attributes: dict[int, tuple[int, ...]]) -> Reply:
        flags = _ACCESS.get(wanted & 3, os.O_RDONLY) | sum(flag for bit, flag in _OPEN_FLAGS.items() if wanted & bit)
        self._files[handle := next(self._handles)] = os.open(path, flags, _mode(attributes, 0o666))
        return _HANDLE, _text(handle)

    def _open_folder(self, path: bytes) -> Reply:
        self._listings[handle := next(self._handles)] = _entries(path, [b".", b"..", *os.listdir(path)])
        return _HANDLE, _text(handle)

    def _close(self, handle: bytes) -> None:
        if not self._listings.pop(handle, None):
            os.close(self._files.pop(handle))


def _read(descriptor: int, offset: int, size: int) -> Reply:
    data = os.pread(descriptor, min(size, _DATA_BYTES), offset)
    return (_DATA, _text(data)) if data or not size else _status(_END)


def _write(descriptor: int, offset: int, data: bytes) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)


def _set_attributes(file: bytes | int, attributes: dict[int, tuple[int, ...]]) -> None:
    if _HAS_SIZE in attributes:
        os.truncate(file, *attributes[_HAS_SIZE])
    if _HAS_OWNER in attributes:
        os.chown(file, *attributes[_HAS_OWNER])
    if _HAS_MODE in attributes:
        os.chmod(file, _mode(attributes, 0))
    if _HAS_TIMES in attributes:
        read_at, written_at = attributes[_HAS_TIMES]
        os.utime(file, (read_at, written_at))


def _rename_without_replacing(old: bytes, new: bytes) -> None:
    if os.path.lexists(new):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    os.rename(old, new)


def _entries(folder: bytes, names: list[bytes]) -> Iterator[bytes]:
    """Yields the SFTP entry of each file: its name, its line as in `ls -l`, and its attributes."""
    for name in names:
        try:
            found = os.lstat(os.path.join(folder, name))
        except FileNotFoundError:  # it has gone meanwhile
            continue
        when = time.strftime("%b %e %H:%M", time.localtime(found.st_mtime))
        owner = f"{found.st_uid:<8} {found.st_gid:<8}"
        line = f"{stat.filemode(found.st_mode)} {found.st_nlink:>4} {owner} {found.st_size:>8} {when} "
        yield _text(name) + _text(line.encode() + name) + _attributes(found)


def _mode(attributes: dict[int, tuple[int, ...]], default: int) -> int:
    return stat.S_IMODE(attributes.get(_HAS_MODE, (default,))[0])


def _attributes(found: os.stat_result) -> bytes:
    times = (min(max(int(each), 0), 0xFFFFFFFF) for each in (found.st_atime, found.st_mtime))
    present = _HAS_SIZE | _HAS_OWNER | _HAS_MODE | _HAS_TIMES
    return struct.pack(">IQ5I", present, found.st_size, found.st_uid, found.st_gid, found.st_mode, *times)


def _describe_disk(disk: os.statvfs_result) -> Reply:
    return _numbers(*disk[:8], disk.f_fsid, disk.f_flag & (os.ST_RDONLY | os.ST_NOSUID), disk.f_namemax)


def _numbers(*values: int) -> Reply:
    return _EXTENDED_REPLY, struct.pack(f">{len(values)}Q", *values)


def _name(path: bytes) -> Reply:
    return _names([_text(path) + _text(path) + bytes(4)])


def _names(entries: list[bytes]) -> Reply:
    return (_NAME, struct.pack(">I", len(entries)) + b"".join(entries)) if entries else _status(_END)


def _unsupported() -> Reply:
    return _status(_UNSUPPORTED, "this server does not have that operation")


def _status(code: int, message: str = "") -> Reply:
    return _STATUS, struct.pack(">I", code) + _text(message.encode()) + _text(b"")


def _text(data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + data


def main() -> None:
    responder, source, sink = _Responder(), sys.stdin.buffer, sys.stdout.buffer
    while header := source.read(4):
        if (size := _Fields(header).number()) > _PACKET_BYTES:
            sys.exit(f"an SFTP request of {size} bytes is too large")
        fields = _Fields(source.read(size))
        kind, number = fields.number("B"), fields.number()
        if kind == _INIT:  # whose number is a version
            kind, number = _VERSION, 3
            body = b"".join(_text(name) + _text(version) for name, version in _EXTENSIONS.items())
        else:
            kind, body = responder.answer(kind, fields)
        sink.write(_text(struct.pack(">BI", kind, number) + body))
        sink.flush()


if __name__ == "__main__":
    main()
