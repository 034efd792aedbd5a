"""Giving each of several selectors a device of its own."""

from collections.abc import Sequence


def assign(choices: Sequence[Sequence[str]]) -> list[str | None]:
    """Give as many places as possible one of their choices, with no choice used twice (Kuhn's algorithm)."""
    place_of: dict[str, int] = {}

    def seat(place: int, tried: set[str]) -> bool:
        for name in sorted(choices[place], key=place_of.__contains__):
            if name not in tried:
                tried.add(name)
                if name not in place_of or seat(place_of[name], tried):
                    place_of[name] = place
                    return True
        return False

    for place in range(len(choices)):
        seat(place, set())
    name_at = {place: name for name, place in place_of.items()}
    return [name_at.get(place) for place in range(len(choices))]
