"""Telling how far a transfer has come."""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterable, Iterator

from ....common.wire.values import Part

Report = Callable[[int, int], object]  # the bytes done, and all bytes
ProgressOption = bool | Report

_QUICK_SECONDS = 0.5


@contextlib.contextmanager
def reporting(option: ProgressOption, title: str, *, counts_bytes: bool = True) -> Generator[Report | None]:
    """Yields the function to which progress is reported, or None.

    The option `True` draws a bar on standard error, if that is a terminal and the transfer is not over at once.
    """
    if not (option is True and sys.stderr and sys.stderr.isatty()):  # rich is slow to import
        yield option if callable(option) else None
        return
    from rich import console, progress

    columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
    amounts = (
        [progress.DownloadColumn(), progress.TransferSpeedColumn()] if counts_bytes else [progress.MofNCompleteColumn()]
    )
    screen = console.Console(stderr=True)
    bar = progress.Progress(*columns, *amounts, console=screen, transient=True)
    task, start = bar.add_task(title), bar.get_time()

    def draw(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if screen.is_terminal and (not counts_bytes or bar.get_time() - start > _QUICK_SECONDS):
            bar.start()

    try:
        yield draw
    finally:
        if bar.live.is_started:
            bar.stop()


def counted(parts: Iterable[Part], report: Report | None, total: int = 0) -> Iterable[Part]:
    """A stream of files gives its own total, in its first entry."""

    def count(report: Report, total: int) -> Iterator[Part]:
        done = 0
        for part in parts:
            yield part
            if isinstance(part, dict):
                total = part.get("total", total)
            else:
                done += len(part)
                report(done, total)

    return count(report, total) if report else parts
