"""Generated trees of files, edits to them and patterns, and a description by which two trees are compared."""

import errno
import os
import shutil
import stat
from pathlib import Path
from typing import NamedTuple

from hypothesis import strategies as st

NAMES = ["a", "b", "c.o", "out", ".hidden", "two words", "ü", "-f", "#x", "!y", "[z]", "st*r", "new\nline"]
LARGE = 300_000  # above which a job's inputs travel as a manifest


class File(NamedTuple):
    contents: bytes
    mode: int
    modified: int


class Folder(NamedTuple):
    mode: int


class Link(NamedTuple):
    target: tuple[str, ...]  # from the tree's top


class Rewrite(NamedTuple):
    """Other contents, with the same size and the same time."""


class Nothing(NamedTuple):
    pass


names = st.sampled_from(NAMES[:4]) | st.sampled_from(NAMES)
paths = st.lists(names, min_size=1, max_size=3).map(tuple)
files = st.builds(
    File,
    st.binary(max_size=8) | st.sampled_from([b"", b"same", b"same", b"large".ljust(LARGE)]),
    st.sampled_from([0o644, 0o600, 0o755, 0o444, 0o666]),
    st.sampled_from([10**9, 1_234_567_890_123_456_789, 1_700_000_000 * 10**9]),
)
folders = st.builds(Folder, st.sampled_from([0o755, 0o700, 0o775]))
links = st.builds(Link, paths)
trees = st.lists(st.tuples(paths, files | files | folders | links), max_size=10)
trees_without_links = st.lists(st.tuples(paths, files | files | folders), max_size=12)
changes = files | folders | st.just(Rewrite()) | st.just(Nothing())
edits = st.lists(st.tuples(paths | st.integers(0, 20), changes), max_size=4)  # a number chooses what is there


@st.composite
def patterns(draw):
    """Those to which rsync and git give one meaning, as far as both know it."""
    steps = draw(
        st.lists(st.sampled_from([*NAMES[:4], "*", "*.o", "?.o", "[ab]", "[[:lower:]]", "#x"]), min_size=1, max_size=2)
    )
    start = draw(st.sampled_from(["", "", "/", "**/"]))
    return start + "/".join(steps) + draw(st.sampled_from(["", "", "/"] + ["/**"] * (start != "**/")))


def apply(top, steps):
    """Make or change a tree. Whatever is in the way of a step is deleted."""
    top.mkdir(parents=True, exist_ok=True)
    for where, node in steps:
        present = sorted(name for name in describe(top) if ".fleetrpc-" not in name)  # which is still being written
        if isinstance(where, int) and not present:
            continue
        path = top / present[where % len(present)] if isinstance(where, int) else top.joinpath(*where)
        for parent in reversed(path.relative_to(top).parents[:-1]):
            if (top / parent).is_symlink() or not (top / parent).is_dir():
                _delete(top / parent)
                (top / parent).mkdir()
        _put(top, path, node)


def _put(top, path, node):
    if isinstance(node, Rewrite):
        if path.is_file() and not path.is_symlink():
            before = path.stat()
            path.chmod(0o600)
            path.write_bytes(bytes((byte + 1) % 256 for byte in path.read_bytes()))
            path.chmod(before.st_mode)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return
    _delete(path)
    if isinstance(node, File):
        path.write_bytes(node.contents)
        os.utime(path, ns=(node.modified, node.modified))
    elif isinstance(node, Folder):
        path.mkdir()
    elif isinstance(node, Link):
        path.symlink_to(os.path.relpath(top.joinpath(*node.target), path.parent))
    if isinstance(node, File | Folder):
        path.chmod(node.mode)


def _delete(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def describe(top, *, is_fresh=False):
    """Times, and folders' modes, are kept only in a fresh copy; the manual says why."""
    described = {}
    for folder, folder_names, file_names in os.walk(top):
        for path in [Path(folder, name) for name in folder_names + file_names]:
            status, name = path.lstat(), str(path.relative_to(top))
            mode = oct(stat.S_IMODE(status.st_mode))
            if path.is_symlink():
                described[name] = "link", os.readlink(path)
            elif path.is_dir():
                described[name] = "folder", is_fresh and (mode, status.st_mtime_ns)
            else:
                contents = path.read_bytes()
                described[name] = contents[:20], hash(contents), mode, is_fresh and status.st_mtime_ns
    return described


def has_loop(top):
    """Whether some link leads through itself."""
    for name in describe(top):
        try:
            (top / name).stat()
        except OSError as error:
            if error.errno == errno.ELOOP:
                return True
    return False
