"""Counts of workers by key, labels and state, so that summaries and explanations visit no worker."""

import itertools
from collections import Counter

from ..common.wire.control import STATES
from .scheduler import Device, Labels, Selector

_MOST_KEYS_NAMED = 50


class Census:
    def __init__(self) -> None:
        self._counts: dict[str, Counter[tuple[Labels, str]]] = {}
        self._counted: dict[str, tuple[Device, str]] = {}

    def count(self, device: Device, state: str) -> bool:
        """Says whether that is news."""
        if self._counted.get(device.name) == (device, state):
            return False
        self.remove(device.name)
        self._counted[device.name] = device, state
        self._counts.setdefault(device.key, Counter())[device.labels, state] += 1
        return True

    def remove(self, name: str) -> None:
        if name not in self._counted:
            return
        device, state = self._counted.pop(name)
        counts = self._counts[device.key]
        counts[device.labels, state] -= 1
        if not counts[device.labels, state]:
            del counts[device.labels, state]
        if not counts:
            del self._counts[device.key]

    def key_of(self, selector: Selector) -> str:
        named = self._counted.get(selector.name or "")
        return selector.key or (named[0].key if named else "")

    def keys(self) -> list[str]:
        return sorted(self._counts)[:_MOST_KEYS_NAMED]

    def by_key(self) -> dict[str, Counter[str]]:
        return {key: self.states(Selector(key)) for key in self._counts}

    def states(self, selector: Selector) -> Counter[str]:
        """How many of the workers that a selector fits are in each state."""
        states = Counter[str]()
        if not selector.name:
            for (labels, state), count in self._counts.get(selector.key or "", Counter[tuple[Labels, str]]()).items():
                if selector.labels <= labels:
                    states[state] += count
            states.subtract(self._states_of(selector.avoid, selector))
            return +states
        return self._states_of(frozenset([selector.name]) - selector.avoid, selector)

    def _states_of(self, names: frozenset[str], selector: Selector) -> Counter[str]:
        selector = selector._replace(avoid=frozenset[str]())
        known = (self._counted[name] for name in names if name in self._counted)
        return Counter(state for device, state in known if selector.fits(device))

    def in_service(self, selector: Selector) -> int:
        states = self.states(selector)
        return states["free"] + states["busy"]

    def names_in_service(self, selector: Selector, most: int) -> list[str]:
        """Visits workers, so it is only for the rare request for several devices."""
        known = self._counted.values() if self.in_service(selector) else ()
        names = (device.name for device, state in known if state in ("free", "busy") and selector.fits(device))
        return list(itertools.islice(names, most))

    def explain(self, selector: Selector) -> tuple[str, str]:
        """Why a request waits: a word for programs and a sentence for people."""
        selector = selector._replace(avoid=frozenset[str]())
        states = self.states(selector)
        tally = ", ".join(f"{states[state]} {state}" for state in STATES if states[state])
        which = f"named {selector.name!r}" if selector.name else f"with key {selector.key!r}"
        if self.in_service(selector):
            return "all_busy", f"all busy (workers {which}: {tally})"
        if states:
            return "none_online", f"none online and in service (workers {which}: {tally})"
        if selector.key and selector.key not in self._counts:
            return "no_such_key", f"no such key {selector.key!r}"
        if not self.states(Selector(selector.key, selector.name)):
            return "no_match", f"there is no worker {which}"
        asked = [label for label in selector.labels if label[0] != "protocol"]
        wanted = ", ".join(f"{name}={value}" for name, value in sorted(asked or selector.labels))
        return "no_match", f"no worker {which} has {wanted}"
