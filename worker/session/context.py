"""What built-in functions need to know of the lease that they serve."""

from ..ipc import Begin

lease = Begin(folder=".", temporary=".")
