"""Counts of workers by key, labels and state, so that summaries and explanations visit no worker."""

import itertools
from collections import Counter

from ...common.wire.states import IN_SERVICE, REPAIRABLE, WORKER_STATES, WorkerState
from .scheduler import Labels, Selector, WorkerTraits

_MOST_KEYS_NAMED = 50


def _usable_by(selector: Selector) -> tuple[str, ...]:
    return (*IN_SERVICE, *REPAIRABLE) if selector.force else IN_SERVICE


class WorkerCounts:
    def __init__(self) -> None:
        self._counts: dict[str, dict[tuple[Labels, str], int]] = {}
        self._counted: dict[str, tuple[WorkerTraits, str]] = {}

    def count(self, device: WorkerTraits, state: str) -> bool:
        """Returns True if the worker's state or traits changed."""
        before = self._counted.get(device.name)
        if before == (device, state):
            return False
        self._counted[device.name] = device, state
        counts = self._counts.setdefault(device.key, {})
        counts[device.labels, state] = counts.get((device.labels, state), 0) + 1
        if before:
            self._uncount(*before)
        return True

    def remove(self, name: str) -> None:
        if before := self._counted.pop(name, None):
            self._uncount(*before)

    def has_any(self, selector: Selector) -> bool:
        """Whether a worker fits, in any state."""
        if selector.name or selector.avoid or selector.is_about_host:
            return bool(self.states(selector))
        return any(selector.accepts(labels) for labels, _ in self._counts.get(selector.key or "", ()))

    def _uncount(self, device: WorkerTraits, state: str) -> None:
        counts = self._counts[device.key]
        counts[device.labels, state] -= 1
        if not counts[device.labels, state]:
            del counts[device.labels, state]
        if not counts:
            del self._counts[device.key]

    def key_of(self, selector: Selector) -> str:
        named = self._counted.get(selector.name or "")
        return selector.key or (named[0].key if named else "")

    def traits_of(self, name: str | None) -> WorkerTraits | None:
        return self._counted[name][0] if name and name in self._counted else None

    def keys(self) -> list[str]:
        return sorted(self._counts)[:_MOST_KEYS_NAMED]

    def by_key(self) -> dict[str, Counter[str]]:
        return {key: self.states(Selector(key)) for key in self._counts}

    def states(self, selector: Selector) -> Counter[str]:
        """How many of the workers that a selector fits are in each state."""
        states: Counter[str] = Counter()
        if selector.is_about_host:
            return Counter(state for device, state in self._counted.values() if selector.fits(device))
        if not selector.name:
            for (labels, state), count in self._counts.get(selector.key or "", {}).items():
                if selector.accepts(labels):
                    states[state] += count
            return states - self._states_of(selector.avoid, selector) if selector.avoid else states
        return self._states_of(frozenset([selector.name]) - selector.avoid, selector)

    def _states_of(self, names: frozenset[str], selector: Selector) -> Counter[str]:
        selector = selector._replace(avoid=frozenset[str]())
        known = (self._counted[name] for name in names if name in self._counted)
        return Counter(state for device, state in known if selector.fits(device))

    def in_service(self, selector: Selector) -> int:
        states = self.states(selector)
        return sum(states[each] for each in _usable_by(selector))

    def names_in_service(self, selector: Selector, most: int) -> list[str]:
        """Visits workers, so it is only for the rare request for several devices."""
        known = self._counted.values() if self.in_service(selector) else ()
        names = (device.name for device, state in known if state in _usable_by(selector) and selector.fits(device))
        return list(itertools.islice(names, most))

    def machines_with(self, selector: Selector, count: int) -> list[str]:
        """Returns those that have so many fitting workers in service, and first those on which most are free."""
        usable, free = Counter[str](), Counter[str]()
        for device, state in self._counted.values() if self.in_service(selector) else ():
            if state in _usable_by(selector) and selector.fits(device):
                usable[device.machine] += 1
                free[device.machine] += state == WorkerState.FREE
        return [machine for machine, _ in free.most_common() if usable[machine] >= count]

    def explain(self, selector: Selector, needed: int = 1) -> tuple[str, str]:
        """Why a request waits: a word for programs and a sentence for people."""
        states = self.states(selector)
        tally = ", ".join(f"{states[state]} {state}" for state in WORKER_STATES if states[state])
        which = f"named {selector.name!r}" if selector.name else f"with key {selector.key!r}"
        if any(states[each] for each in _usable_by(selector)):
            free = states[WorkerState.FREE]
            verdict = "all busy" if not free else "too few are free" if free < needed else "not its turn yet"
            return "all_busy", f"{verdict} (workers {which}: {tally})"
        if states:
            return "none_online", f"none online and in service (workers {which}: {tally})"
        if selector.key and selector.key not in self._counts:
            return "no_such_key", f"no such key {selector.key!r}"
        if not self.states(Selector(selector.key, selector.name, keys=selector.keys)):
            return "no_match", f"there is no worker {which}" + (" that --keys allows" if selector.keys else "")
        asked = [label for label in selector.labels if label[0] != "protocol"]
        excluded = [f"{name}!={value}" for name, value in sorted(selector.excluded) if name]
        wanted = [f"{name}={value}" for name, value in sorted(asked if asked or excluded else selector.labels)]
        return "no_match", f"no worker {which} has {', '.join(wanted + excluded)}"
