"""What the labels of a request mean. They travel as a map of names to values.

`NAME!` stands for `NAME!=VALUE`: the worker must lack that value, which it also does if it lacks the label. A map has
each name only once, so further exclusions of the same name have more marks: `NAME!!`. FORCE says nothing of the
worker: it lets in those that are out of service.
"""

from collections.abc import Collection, Iterable

Label = tuple[str, str]

FORCE: Label = ("lease.force", "yes")
HOST = "host"  # the name of a label that every worker gives itself

_NOT = "!"


def as_map(labels: Iterable[Label]) -> dict[str, str]:
    """Returns the labels as a request carries them.

    Of a wanted name that is given twice, the last value counts. Every exclusion is kept.
    """
    mapped: dict[str, str] = {}
    for name, value in labels:
        while is_exclusion(name) and name in mapped:
            name += _NOT
        mapped[name] = value
    return mapped


def is_exclusion(name: str) -> bool:
    return name.endswith(_NOT)


def split(labels: Collection[Label]) -> tuple[frozenset[Label], frozenset[Label]]:
    """Returns the labels that a worker must have, and those that it must not."""
    wanted = frozenset(label for label in labels if not is_exclusion(label[0]) and label != FORCE)
    return wanted, frozenset((name.rstrip(_NOT), value) for name, value in labels if is_exclusion(name))


def fits(labels: Collection[Label], of_worker: Collection[Label]) -> bool:
    wanted, excluded = split(labels)
    return wanted.issubset(of_worker) and excluded.isdisjoint(of_worker)
