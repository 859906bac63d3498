"""Picks each segment's launch for the sizes of a call, by the conditions of those that exist."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuser.ir.launch import Launch

# A fusion's launches, the newest first, each after the test of whether it serves some sizes. It only grows.
Launches = list[tuple[Callable[..., bool], Launch]]
# From a program's sizes to a launch for each of its segments, or to None if some segment has none for them.
Dispatch = Callable[..., list[Launch] | None]


def dispatcher(segments: Sequence[tuple[Launches, tuple[int, ...]]]) -> Dispatch:
    """Each segment has its launches, and the positions of its own sizes among the program's."""
    defaults = [launches[0][1] for launches, _ in segments]
    alike: dict[tuple, tuple[Launches, tuple[int, ...], list[int]]] = {}
    for number, (launches, positions) in enumerate(segments):
        if positions:
            alike.setdefault((id(launches), positions), (launches, positions, []))[2].append(number)
    choices = list(alike.values())

    def dispatch(*sizes: int) -> list[Launch] | None:
        chosen = defaults.copy()
        for launches, positions, numbers in choices:
            own = [sizes[position] for position in positions]
            for serves, launch in launches:
                if serves(*own):
                    for number in numbers:
                        chosen[number] = launch
                    break
            else:
                return None
        return chosen

    return dispatch if choices else lambda *sizes: defaults
