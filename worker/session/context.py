"""What built-in functions need to know of their worker, and of the lease that they serve."""

from ..cache import Cache
from ..ipc import Begin, SessionSettings

settings = SessionSettings()
lease = Begin(folder=".", temporary=".", protocol="")


def cache() -> Cache:
    return Cache(settings.cache_dir, settings.cache_size)
