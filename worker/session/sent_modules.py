"""The host's own modules, which it has sent as source. They lie in a temporary folder that is first on the path."""

import contextlib
import importlib
import sys
from pathlib import Path
from types import ModuleType

from . import context

Source = tuple[str, bool, bytes, bool]  # its name, whether it is a package, its text, and whether the host reloaded it

_stand_ins: dict[str, ModuleType] = {}  # for modules that could not be imported


def import_sent(sources: list[Source], wanted: str | None) -> tuple[list[str], str]:
    """Stores the sources and imports one. Returns the names of all that are imported, and why it failed, or ""."""
    sys.dont_write_bytecode = True  # cached bytecode can miss an edit made within a second
    if str(_folder()) not in sys.path:
        sys.path.insert(0, str(_folder()))
    if taken := [name for name, *_ in sources if name in sys.modules and not _is_sent(name)]:
        return [], f"it already has another module named {taken[0]}"
    changed = [name for name, is_package, text, reloaded in sources if _store(name, is_package, text) or reloaded]
    importlib.invalidate_caches()
    failure = ""
    try:
        for name in changed:
            if name in _stand_ins:
                _forget(name)
            elif name in sys.modules:
                importlib.reload(sys.modules[name])
        if wanted:
            if wanted in _stand_ins:  # of another attachment
                _forget(wanted)
            importlib.import_module(wanted)
    except (Exception, SystemExit) as error:
        failure = f"{type(error).__name__}: {error}"
    return [name for name in list(sys.modules) if _is_sent(name) and name not in _stand_ins], failure


def register_if_free(module: ModuleType) -> None:
    """Lets an `import`, and pickle, find a module that the host has filled in name by name."""
    name = module.__name__
    parent, _, last = name.rpartition(".")
    if (name not in sys.modules or name in _stand_ins) and (not parent or _is_sent(parent)):
        sys.modules[name] = _stand_ins[name] = module
        if parent:
            setattr(sys.modules[parent], last, module)


def forget_all() -> None:
    """Forget the modules that the host has sent, so that uploaded ones of the same names can be imported.

    The program keeps those that it already refers to.
    """
    for name in list(filter(_is_sent, list(sys.modules))):
        _forget(name)
    with contextlib.suppress(ValueError):
        sys.path.append(sys.path.pop(sys.path.index(str(_folder()))))


def _folder() -> Path:
    return Path(context.lease.temporary, "fleetrpc-modules")


def _is_sent(name: str) -> bool:
    module = sys.modules.get(name)
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return name in _stand_ins or (isinstance(file, str) and file.startswith(f"{_folder()}/"))


def _forget(name: str) -> None:
    sys.modules.pop(name, None)
    _stand_ins.pop(name, None)


def _store(name: str, is_package: bool, text: bytes) -> bool:
    """Returns True if that has changed the file."""
    place = _folder().joinpath(*name.split("."))
    path = place / "__init__.py" if is_package else place.with_suffix(".py")
    if path.exists() and path.read_bytes() == text:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text)
    return True
