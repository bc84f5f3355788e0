"""A module's state, as its entries declare it one after another."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensorkiln.base.dtypes import BY_NUMPY_NAME
from tensorkiln.base.errors import CompileError
from tensorkiln.base.names import is_under, quoted
from tensorkiln.base.signature import ArraySpec, most_open_sizes
from tensorkiln.frontend.reading.roles import Roles
from tensorkiln.ir.contents import Array


class StateTable:
    def __init__(self, roles: Roles) -> None:
        self.specs: list[ArraySpec] = []
        self._roles = roles
        self._positions: dict[str, int] = {}
        self._held: dict[str, bytes | memoryview] = {}  # A model's own first values.
        self._taken: set[str] = set()
        self._given: set[str] = set()

    def take(self, name: str, spec: ArraySpec, entry: str, held: bytes | memoryview | None = None) -> int:
        """An entry has it as an argument, or its model holds it."""
        self._taken.add(name)
        if held is not None:
            self._held.setdefault(name, held)
        return self._declare(name, spec, f"{entry!r} takes")

    def give(self, name: str, spec: ArraySpec, entry: str) -> int:
        self._given.add(name)
        return self._declare(name, spec, f"{entry!r} returns")

    def _declare(self, name: str, spec: ArraySpec, use: str) -> int:
        spec = replace(spec, name=name)
        if most_open_sizes([spec]):
            raise CompileError(f"state needs a fixed shape, but {use} {name} as {spec}")
        if (position := self._positions.setdefault(name, len(self.specs))) == len(self.specs):
            self.specs.append(spec)
        if self.specs[position] != spec:
            raise CompileError(f"the state {name} is {self.specs[position]}, but {use} it as {spec}")
        return position

    def initial_values(self, choices: str) -> tuple[Array | None, ...]:
        """Checks, once all entries are known, that the state is what the caller meant."""
        for root in self._roles.state:
            if not any(is_under(name, root) for name in self._taken):
                raise CompileError(f"state: no entry has an argument {root!r}; the names are {choices}")
            if not any(is_under(name, root) for name in (*self._given, *self._held)):
                raise CompileError(
                    f"state: no entry has a result named {root!r}, so it would never change; "
                    f"return its new value in a dict, as in {{{root!r}: ...}}"
                )
        if strays := sorted((self._given | self._roles.initial.keys()) - self._taken):
            raise CompileError(
                f"state: no entry takes {quoted(strays)}; they take {quoted(sorted(self._taken))}"
            )
        if fixed := sorted(self._taken - self._given - self._held.keys()):
            raise CompileError(f"state: no entry returns {quoted(fixed)}, which would never change")
        arrays = (self._initial(name, self.specs[position]) for name, position in self._positions.items())
        return tuple(x if x is not None and x.reshape(-1).view(np.uint8).any() else None for x in arrays)

    def _initial(self, name: str, spec: ArraySpec) -> Array | None:
        given, dtype = self._roles.initial.get(name), spec.dtype
        if given is None:
            return np.frombuffer(self._held[name], dtype.numpy) if name in self._held else None
        kind = BY_NUMPY_NAME.get(given.dtype.name)
        if kind and given.shape == spec.shape and (dtype.is_complex or not kind.is_complex):
            with np.errstate(all="ignore"):
                array = given.astype(dtype.numpy, order="C")
            # A float may be rounded, but may not lose its magnitude.
            rounds = dtype.is_float or dtype.is_complex
            if (np.isfinite(array) == np.isfinite(given) if rounds else array == given).all():
                return array
        found = f"{given.dtype.name}[{','.join(map(str, given.shape))}]"
        raise CompileError(f"the state {name} is {spec}, which its initial value, a {found}, does not fit")
