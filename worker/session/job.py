"""A job's part in its session process: it unpacks the inputs, takes snapshots of the checkpoint, and packs the outputs.

That happens on a thread, so that the process can serve the guests who look into the job meanwhile.
"""

import contextlib
import dataclasses
import json
import os
import socket
import sys
import time
from collections.abc import Iterable, Iterator

from ...common.errors import FleetError, LimitError, PathError, is_disk_fault
from ...common.files.archive import read_archive
from ...common.files.identity import digest_of
from ...common.files.listing import list_bytes, no_match_note
from ...common.files.local import delete
from ...common.files.manifest import Span, joined
from ...common.files.transfer import read_chunks
from ...common.wire.jobs import JobResult
from ...common.wire.schema import from_plain
from ...common.wire.states import Outcome
from ...common.wire.values import Part, Stream
from .. import ipc
from ..job_talk import FILES, Archive, JobPlan, Packed, Wish, line_of
from .builtins import files
from .job_outputs import pack
from .snapshots import Snapshots

_CONSOLE_SECONDS = 0.2  # for what the board printed as the command ended


class JobSession:
    """worker/job_talk.py says what passes over `sock`."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._descriptors = dict(zip(FILES, socket.recv_fds(sock, 1, len(FILES))[1], strict=True))
        for descriptor in self._descriptors.values():
            os.set_inheritable(descriptor, False)
        with open(self._descriptors["plan"], "rb") as plan:
            self._plan = from_plain(JobPlan, json.load(plan))
        self._spec = self._plan.order.spec
        self._makers: dict[str, str] = {}  # the earlier job that made each file

    def serve(self) -> ipc.HungUp:
        try:
            result = self._attempt()
        except Exception as error:  # on a thread, nothing else would report it
            result = _failure(error)
        return ipc.HungUp(result.outcome, result.detail, result.returncode)

    def _attempt(self) -> JobResult:
        try:
            self._unpack_inputs()
        except OSError as error:
            if is_disk_fault(error):
                return JobResult(Outcome.UNFIT, f"its inputs cannot be unpacked: {error}")
            raise
        self._socket.sendall(b"u")
        last = self._answer_wishes()
        if not (last and (result := last.result)):
            return JobResult(Outcome.REVOKED, "the job was stopped before its command began")
        try:
            self._socket.sendall(line_of(self._pack_outputs() if last.wants_outputs else Packed(False)))
        except (FleetError, OSError) as error:
            self._socket.sendall(line_of(Packed(False, lost=[f"its outputs are lost: {error}"[:500]])))
            context = f"{result.detail}, but its outputs are lost: "
            if isinstance(error, OSError) and is_disk_fault(error):
                return JobResult(Outcome.LOST, f"{context}{error}")
            return _failure(error, context)
        return result

    def _answer_wishes(self) -> Wish | None:
        """Take snapshots, until a wish tells of the command's end. Returns that one."""
        with open(self._descriptors["changes"], "r+b") as changes:
            folder, most_bytes = self._spec.checkpoint, self._plan.order.most_output_bytes
            snapshots = Snapshots(folder, changes, most_bytes) if folder else None
            for line in self._socket.makefile("rb"):
                wish = from_plain(Wish, json.loads(line))
                if wish.result or not snapshots:
                    return wish
                self._socket.sendall(line_of(snapshots.take(wish)))
        return None

    def _unpack_inputs(self) -> None:
        start = 0
        with open(self._descriptors["inputs"], "rb") as inputs:
            for archive in self._plan.archives:
                if archive.is_checkpoint:  # which must not be mixed with a folder of that name among the inputs
                    with contextlib.suppress(FileNotFoundError):
                        delete(files.locate(self._spec.checkpoint or ""))
                replaced: dict[str, str] = {}
                parts = read_archive(joined([Span.of(inputs, start, archive.size)]))
                try:
                    files.upload(Stream(self._noting_replaced(parts, archive, replaced) if self._spec.after else parts))
                except (FileExistsError, NotADirectoryError) as error:
                    name = os.path.relpath(error.filename, files.locate(""))
                    origin = f"the outputs of job {archive.made_by}" if archive.made_by else "its uploads"
                    raise PathError(f"{origin} need a folder for {name!r}, where an earlier input is a file") from None
                self._check_replaced(archive, replaced)
                start += archive.size

    def _noting_replaced(self, parts: Iterable[Part], archive: Archive, replaced: dict[str, str]) -> Iterator[Part]:
        """Put the digest of each earlier job's output that this archive replaces into `replaced`."""
        for part in parts:
            if isinstance(part, dict) and not (part["folder"] or part.get("link") or archive.is_checkpoint):
                if (name := os.path.normpath(part["name"])) in self._makers:
                    replaced[name] = _digest_of_file(name)
                elif archive.made_by:
                    self._makers[name] = archive.made_by
            yield part

    def _check_replaced(self, archive: Archive, replaced: dict[str, str]) -> None:
        for name in [name for name, digest in replaced.items() if digest != _digest_of_file(name)]:
            if archive.made_by:
                makers = f"jobs {self._makers[name]} and {archive.made_by}"
                raise PathError(f"{makers} have each made another {name!r}; give their outputs different names")
            print(f"fleetrpc: the upload {name!r} replaces that of job {self._makers[name]}", file=sys.stderr)

    def _pack_outputs(self) -> Packed:
        listing, notes, unmatched = files.list_matching(self._spec.download)
        if self._spec.console_log:
            time.sleep(_CONSOLE_SECONDS)
            with open(self._descriptors["console"], "rb") as console:
                ((entry, contents),) = list_bytes(console.read(), "console.log")
            listing.append((dataclasses.replace(entry, modified=time.time_ns()), contents))
        no_matches = [*map(no_match_note, unmatched)]
        notes = [note for note in notes if note not in no_matches]
        packed = pack(listing, notes, self._plan, self._descriptors["outputs"], self._descriptors["kept"])
        packed.missing = [place for place, pattern in enumerate(self._spec.download) if pattern in unmatched]
        for note in no_matches + notes:
            print(f"fleetrpc: {note}", file=sys.stderr)
        return packed


def _digest_of_file(name: str) -> str:
    with files.locate(name).open("rb") as file:
        return digest_of(read_chunks(file))


def _failure(error: Exception, context: str = "") -> JobResult:
    return JobResult(Outcome.LIMIT if isinstance(error, LimitError) else Outcome.ERROR, f"{context}{error}")
