"""The user's own folders for settings, state and caches."""

from collections.abc import Callable
from pathlib import Path

import platformdirs

NO_HOME = "this user has no home folder"


def config_file(name: str) -> Path | None:
    folder = _in_home(platformdirs.user_config_path)
    return folder and folder / name


def state_folder() -> Path | None:
    return _in_home(platformdirs.user_state_path)


def cache_folder() -> Path | None:
    return _in_home(platformdirs.user_cache_path)


def _in_home(find: Callable[[str], Path]) -> Path | None:
    """Returns None for a user with neither HOME nor an entry in passwd, as a service or a container may have."""
    try:
        folder = find("fleetrpc")
    except RuntimeError:
        return None
    return folder if folder.is_absolute() else None  # an older platformdirs leaves the `~` in it
