"""The names that a worker without --name tries, in order: HOST-KEY, HOST-KEY-2 and so on."""

from ..settings import WorkerSettings, default_name
from ..storage.lease_file import held_with
from ..storage.work_dir import folder_name

_MOST_ON_ONE_HOST = 1024


def names_to_try(settings: WorkerSettings) -> list[str]:
    """Returns the names that a worker without one may take, in the order to try them.

    Workers may start in any order, so a name with a held lease goes only to the worker with the same settings.
    """
    stem = default_name(settings.key)
    names = [stem, *(f"{stem}-{number}" for number in range(2, _MOST_ON_ONE_HOST))]
    if not (settings.work_dir / folder_name(names[1])).exists():  # it is the only one, also if its settings change
        return names
    holders = {name: held_with(settings.work_dir / folder_name(name)) for name in names}
    own = [name for name in names if holders[name] == settings.digest]
    return own + [name for name in names if holders[name] is None]
