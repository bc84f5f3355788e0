"""A module's external weights, as its entries declare them one after another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tensorkiln.base.errors import CompileError
from tensorkiln.base.names import dotted, is_under, without_root
from tensorkiln.base.signature import ArraySpec, WeightSpec, most_open_sizes
from tensorkiln.frontend.reading.roles import Roles


class WeightTable:
    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self._specs: list[ArraySpec] = []
        self._positions: dict[str, int] = {}  # Under each of a weight's names.
        self._all: dict[str, None] = {}

    def allow(self, names: Sequence[str]) -> None:
        """A file of weights may hold these, whether or not an entry needs them."""
        self._all.update(dict.fromkeys(names))

    def take(self, names: Sequence[str], spec: ArraySpec, entry: str) -> int:
        if most_open_sizes([spec]):
            raise CompileError(f"a weight needs a fixed shape, but {entry!r} takes {names[0]} as {spec}")
        position = next((self._positions[x] for x in names if x in self._positions), len(self._specs))
        if position == len(self._specs):
            self._specs.append(replace(spec, name=names[0]))
        if str(known := self._specs[position]) != str(spec):
            raise CompileError(f"the weight {known.name} is {known}, but {entry!r} takes it as {spec}")
        for name in names:
            self._positions.setdefault(name, position)
        return position

    def check_found(self, names: Sequence[str], choices: str, has_own: bool) -> None:
        """`names` are those that could have been chosen, and `choices` lists them for a message."""
        for root in self._roles.weights:
            if not any(is_under(name, root) for name in names):
                raise CompileError(
                    f"external_weights: no entry has an argument {root!r}; the names are {choices}"
                )
        if self._roles.all_own_weights and not has_own:
            raise CompileError(
                "external_weights=True needs a model that holds named weights, as PyTorch's and ONNX's do; "
                f"otherwise list the arguments that are weights, from {choices}"
            )

    def finish(self) -> tuple[tuple[WeightSpec, ...], tuple[str, ...]]:
        """The weights, and the names that are allowed but not needed."""
        spellings = {name: self._spellings(name) for name in self._all}
        counts = Counter(x for each in spellings.values() for x in each)
        names: list[list[str]] = [[] for _ in range(len(self._specs) + 1)]
        for name, each in spellings.items():
            names[self._positions.get(name, -1)] += [x for x in each if x == name or counts[x] == 1]
        pairs = zip(self._specs, names, strict=False)
        weights = tuple(WeightSpec(spec, tuple(x for x in each if x != spec.name)) for spec, each in pairs)
        return weights, tuple(names[-1])

    def _spellings(self, name: str) -> list[str]:
        """Files of weights spell `params['a']['w']` with dots, and often without the argument's name."""
        forms = [name, *(without_root(name, root) for root in self._roles.weights)]
        return list(dict.fromkeys([*forms, *map(dotted, forms)]))
