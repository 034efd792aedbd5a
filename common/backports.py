"""What Python 3.10 lacks."""

import sys

if sys.version_info >= (3, 11):
    from asyncio import timeout
    from typing import Self, Unpack

    import tomllib
else:
    import tomli as tomllib
    from async_timeout import timeout
    from typing_extensions import Self, Unpack

__all__ = ["Self", "Unpack", "timeout", "tomllib"]
