"""What built-in functions need to know of their worker, and of the lease that they serve."""

from typing import TYPE_CHECKING

from ..ipc import Begin, SessionSettings

if TYPE_CHECKING:
    from ..storage.cache import Cache
    from .handles import HandleTable
    from .remote_cache import RemoteCache

settings = SessionSettings()
lease = Begin(folder=".", temporary=".", protocol="")
remote_cache: "RemoteCache | None" = None
handles: "HandleTable"  # of the client whose call is running


def cache() -> "Cache | RemoteCache":
    from ..storage.cache import Cache

    return remote_cache or Cache(settings.cache_dir, settings.cache_size)
