"""What a pool is made with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...common.errors import ConfigError
from ..leasing.request import LeaseRequest


@dataclass
class PoolSettings:
    """`Tracker.pool` describes each."""

    request: LeaseRequest
    retries: int
    max_workers: int | None
    reuse: bool
    initializer: Callable[[Any], Any] | None
    item_timeout: float | None

    def __post_init__(self) -> None:
        if self.item_timeout is not None and not self.item_timeout > 0:
            raise ConfigError(f"item_timeout must be more than 0 seconds, not {self.item_timeout!r}")
        self.request.start.restarts = self.reuse or None
