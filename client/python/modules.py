"""Has the worker import the user's own modules, from their source."""

import sys
from collections.abc import Callable
from typing import Any

from .inspection import Globals
from .sources import NoSourceError, sources_for


class SentModules:
    """A module that the worker cannot import, as when it reads a file of the host's, is sent like a script instead."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self.why_not_imported: dict[str, str] = {}
        self._call = call
        self._sent: dict[str, Any] = {}  # the spec that each module had here when its source was sent
        self._tried: dict[str, Any] = {}  # and when the worker imported it, or failed to

    def is_imported(self, namespace: Globals) -> bool:
        """True if the worker has imported the module with these globals. It tries to, the first time."""
        name = namespace.get("__name__", "")
        if name == "__main__" or getattr(sys.modules.get(name), "__dict__", None) is not namespace:
            return False
        if name not in self._tried or self.was_reloaded(namespace):
            self.send(name)
        return name not in self.why_not_imported

    def was_reloaded(self, namespace: Globals) -> bool:
        spec = namespace.get("__spec__")
        return self._tried.get(namespace.get("__name__", ""), spec) is not spec

    def send(self, name: str, *, and_import: bool = True) -> None:
        self.why_not_imported.pop(name, None)
        try:
            sources = sources_for(name)
        except NoSourceError as error:
            return self._note_failure(name, str(error))
        if failed := next((each.name for each in sources if each.name in self.why_not_imported), None):
            return self._note_failure(name, f"it needs {failed}")
        new = [each for each in sources if each.name not in self._sent or self._sent[each.name] is not each.spec]
        files = [(each.name, each.is_package, each.text, bool(self._sent.get(each.name))) for each in new]
        if not (files or and_import):
            return None
        imported, failure = self._call("fleetrpc.program.import", files, name if and_import else None)
        self._sent |= {each.name: each.spec for each in new}
        self._tried |= {each.name: each.spec for each in sources if each.name in imported and each.spec}
        return self._note_failure(name, failure) if failure else None

    def _note_failure(self, name: str, why: str) -> None:
        self.why_not_imported[name] = why
        self._tried[name] = getattr(sys.modules.get(name), "__spec__", None)
