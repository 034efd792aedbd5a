"""What `--result` writes: how a command ended, which its exit code alone cannot say."""

import contextlib
import json
from collections.abc import Generator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import click

from ...common import errors
from ...common.wire.states import Outcome
from ..options.flags import FILE

_OUTCOMES: dict[type[BaseException], Outcome] = {
    errors.CommandTimeoutError: Outcome.TIMEOUT,
    errors.SessionTimeoutError: Outcome.TIMEOUT,
    errors.WaitTimeoutError: Outcome.EXPIRED,
    errors.LeaseRevokedError: Outcome.REVOKED,
    errors.WorkerLostError: Outcome.LOST,
    errors.SessionCrashedError: Outcome.CRASHED,
    errors.LimitError: Outcome.LIMIT,
    KeyboardInterrupt: Outcome.CANCELLED,
    SystemExit: Outcome.CANCELLED,  # which a signal raises while there is a terminal
}


@dataclass
class TaskResult:
    outcome: Outcome = Outcome.ERROR
    detail: str = ""
    returncode: int | None = None
    worker: str | None = None
    downloads: list[str] = field(default_factory=list[str])
    missing: list[str] = field(default_factory=list[str])  # the patterns that match nothing, or were never tried

    @contextlib.contextmanager
    def noting_failure(self) -> Generator[None]:
        try:
            yield
        except BaseException as error:
            self.outcome = next((each for kind, each in _OUTCOMES.items() if isinstance(error, kind)), Outcome.ERROR)
            self.detail = "it was interrupted" if self.outcome is Outcome.CANCELLED else str(error)
            raise


@contextlib.contextmanager
def writing(path: Path | None, results: TaskResult | list[TaskResult]) -> Generator[None]:
    """Write the results as they are when the block ends, however it ends."""
    try:
        yield
    finally:
        if path:
            path.write_text(json.dumps(results, default=asdict, indent=2) + "\n")


def _emptied(context: click.Context, _parameter: click.Parameter, path: Path | None) -> Path | None:
    """Empties the file at once, so that an earlier result never passes for this one, and a bad path shows now."""
    if path and not context.resilient_parsing:
        path.write_text("")
    return path


result_option = click.option(
    "--result",
    type=FILE,
    is_eager=True,
    callback=_emptied,
    help="Write how it ended, and which downloads arrived, as JSON.",
)
