"""What built-in functions need to know of their worker, and of the lease that they serve."""

from typing import TYPE_CHECKING

from ..ipc import Begin, SessionSettings

if TYPE_CHECKING:
    from ..storage.cache import Cache

settings = SessionSettings()
lease = Begin(folder=".", temporary=".", protocol="")


def cache() -> "Cache":
    from ..storage.cache import Cache

    return Cache(settings.cache_dir, settings.cache_size)
