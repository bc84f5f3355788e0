"""Picks the static or the donated arguments out of a call, and puts them back."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorkiln.base.errors import ArgumentError

Arguments = tuple[Sequence[Any], dict[str, Any]]
Static = tuple[tuple[int | str, type, Any], ...]  # With each value's type, since 1 == 1.0 == True.


class Selection:
    """Some of a function's parameters, whether a call passes them by position or by name."""

    def __init__(
        self,
        function: Callable[..., Any],
        option: str,
        numbers: int | Iterable[int],
        names: str | Iterable[str],
    ) -> None:
        self.numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
        self.names = {names} if isinstance(names, str) else set(names or ())
        try:
            parameters = inspect.signature(function).parameters
        except (TypeError, ValueError):  # Not every callable has a signature.
            return
        kinds, kind = [parameter.kind for parameter in parameters.values()], inspect.Parameter
        positional = [name for name in parameters if parameters[name].kind <= kind.POSITIONAL_OR_KEYWORD]
        if kind.VAR_KEYWORD not in kinds and (unknown := sorted(self.names - parameters.keys())):
            raise ArgumentError(f"{option}_argnames has {unknown[0]!r}, which is not a parameter")
        if kind.VAR_POSITIONAL not in kinds:
            count = len(positional)
            if unknown_numbers := sorted(self.numbers - set(range(-count, count))):
                raise ArgumentError(
                    f"{option}_argnums has {unknown_numbers[0]}, but there are {count} positional parameters"
                )
            self.numbers = {number % count for number in self.numbers}
        for number, name in enumerate(positional):
            if number in self.numbers or name in self.names:
                self.numbers.add(number)
                if parameters[name].kind != kind.POSITIONAL_ONLY:
                    self.names.add(name)

    def split(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Arguments, Static]:
        """The arguments with None for each selected one, and the selected ones with their places."""
        if not self.numbers and not self.names:
            return (args, kwargs), ()
        rest, count = list(args), len(args)
        selected: list[tuple[int | str, type, Any]] = []
        for number in {number % count for number in self.numbers if -count <= number < count}:
            selected.append((number, type(args[number]), args[number]))
            rest[number] = None
        if kwargs:
            selected += [(name, type(kwargs[name]), kwargs[name]) for name in self.names if name in kwargs]
            kwargs = {name: value for name, value in kwargs.items() if name not in self.names}
        return (rest, kwargs), tuple(selected)


def rejoin(dynamic: Arguments, static: Static) -> Arguments:
    args, kwargs = list(dynamic[0]), dict(dynamic[1])
    for place, _, value in static:
        if isinstance(place, str):
            kwargs[place] = value
        else:
            args[place] = value
    return args, kwargs
