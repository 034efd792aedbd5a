"""Packs a job's outputs: those that fit the tracker's limit, and apart from them those that wait on this worker."""

import shutil
import tarfile

from ...common.errors import LimitError, is_disk_fault
from ...common.files.archive import write_archive
from ...common.files.entries import Entry, Listing
from ...common.units import format_size
from ...common.wire.jobs import Files
from ..job_talk import JobPlan, Packed
from .builtins.files import locate

_NAMES_TOLD = 10


def pack(listing: Listing, notes: list[str], plan: JobPlan, outputs: int, kept: int) -> Packed:
    """Write the two archives to these descriptors. `notes` says what is left out, and is added to."""
    most_bytes = plan.order.most_output_bytes
    fitting, rest = _split(listing, most_bytes)
    if rest and not plan.order.may_keep_outputs:
        raise LimitError(f"{_described(rest)} would pass the limit of {format_size(most_bytes)} (--max-job-size)")
    if fitting:
        notes += _write(fitting, outputs)
    # All that is kept takes no more room than it leaves free, so at most half of what the disk has to give.
    rest, too_large = _split(rest, shutil.disk_usage(locate("")).free - plan.kept_bytes)
    try:
        notes += _write(rest, kept) if rest else []
    except OSError as error:
        if not is_disk_fault(error):
            raise
        rest, too_large = [], rest + too_large
    if too_large:
        notes.append(f"{_described(too_large)} fit neither --max-job-size nor the worker's room for such outputs")
    lost = [note[:500] for note in notes[:_NAMES_TOLD]]
    lost += [f"{len(notes) - len(lost)} more are named in the job's log"] if len(notes) > len(lost) else []
    return Packed(bool(fitting), kept=_described(rest) if rest else None, lost=lost or None)


def _write(listing: Listing, descriptor: int) -> list[str]:
    with open(descriptor, "wb") as file:
        return write_archive(listing, file, harmless=OSError)


def _split(listing: Listing, most_bytes: int) -> tuple[Listing, Listing]:
    """Returns what fits an archive of that size, and the other files. The smallest have the first claim."""
    left, beyond = most_bytes - tarfile.RECORDSIZE, set[str]()
    for entry in sorted((entry for entry, _ in listing), key=lambda each: (each.is_file, each.size)):
        left -= _bytes_in_archive(entry)
        if left < 0 and entry.is_file:
            beyond.add(entry.name)
    return [each for each in listing if each[0].name not in beyond], [
        each for each in listing if each[0].name in beyond
    ]


def _bytes_in_archive(entry: Entry) -> int:
    return entry.size + len(entry.name.encode()) + 4 * tarfile.BLOCKSIZE  # two headers, an exact time, and padding


def _described(listing: Listing) -> Files:
    names = [entry.name[:200] for entry, _ in listing[:_NAMES_TOLD]]
    return Files(len(listing), sum(entry.size for entry, _ in listing), names)
