"""What built-in functions need to know of their worker, and of the lease that they serve."""

from ..ipc import Begin, SessionSettings

settings = SessionSettings()
lease = Begin(folder=".", temporary=".", protocol="")
