"""One entry, ready to call. The C core does the call, and comes here for what only Python knows."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from tensorkiln.base.errors import ArgumentError
from tensorkiln.base.signature import Signature
from tensorkiln.runtime import _native, arguments
from tensorkiln.runtime.programs import Program
from tensorkiln.runtime.results import results_type


class Entry(_native.Caller):
    """`entry(*arrays, donate=(), out=None, **arrays_by_name)` returns a flat tuple of arrays."""

    def __init__(self, program: Program, name: str | None, session: _native.Session | None = None) -> None:
        self._program, self._name, self._session = program, name, session
        self._positions: dict[str, list[int]] | None = None

    @property
    def signature(self) -> Signature:
        signature, _, _, updates = self._program.outline.entries[self._number]
        return replace(signature, results=signature.results[: -len(updates)]) if updates else signature

    @property
    def _number(self) -> int:
        return self._program.entry_number(self._name)

    def __repr__(self) -> str:
        takes, gives = len(self.signature.arguments), len(self.signature.results)
        return f"<Entry {self.signature.name!r}: {takes} in, {gives} out>"

    def _borrow(self, value: object, label: str) -> _native.Array | None:
        if (gpu := self._program.load().gpu) is None:
            return None
        from tensorkiln.runtime.device_arrays import borrow

        return borrow(gpu, value, label)

    # The C core calls the methods below.

    def _bind(self) -> None:
        number, outline = self._number, self._program.outline
        (signature, reads, _, updates), (model, gpu) = outline.entries[number], self._program.load()
        specs = (*signature.arguments, *(outline.state[x] for x in reads), *signature.results)
        results = results_type(tuple(spec.name for spec in signature.results))
        on_gpu: tuple[Any, Any, Any] = None, None, None
        if gpu:
            from tensorkiln.runtime.device_arrays import DeviceArray

            on_gpu = gpu, DeviceArray, gpu.borrowed
        self._attach(
            model, self._session, number, tuple(x.dtype.numpy for x in specs), results, *on_gpu, bool(updates)
        )

    def _arrange(self, values: tuple[object, ...], keywords: dict[str, object] | None) -> tuple[object, ...]:
        if self._positions is None:
            self._positions = arguments.positions_by_name(self.signature)
        named = {name: x for name, x in (keywords or {}).items() if name not in ("donate", "out")}
        return arguments.arrange(self.signature, self._positions, values, named)

    def _convert(self, index: int, value: object) -> object:
        spec = self.signature.arguments[index]
        label = arguments.label(index, spec)
        return self._borrow(value, label) or arguments.convert(label, spec, value)

    def _with_updates(self, values: tuple[object, ...], out: object) -> tuple[object, ...]:
        """The whole of `out`, for an entry that changes arguments in place."""
        signature, _, _, updates = self._program.outline.entries[self._number]
        own = len(signature.results) - len(updates)
        given = [None] * own if out is None else list(out) if isinstance(out, tuple | list) else [out]
        if len(given) != own:
            raise ArgumentError(f"out has {len(given)} arrays, but there are {own} results")
        labels = {n: arguments.label(n, signature.arguments[n]) for n in updates}
        changed = (self._borrow(values[n], x) or arguments.writable(x, values[n]) for n, x in labels.items())
        return (*given, *changed)

    def _without_updates(self, results: tuple[object, ...]) -> tuple[object, ...]:
        specs = self.signature.results
        kind: Any = results_type(tuple(spec.name for spec in specs))
        return kind(*results[: len(specs)]) if kind else tuple(results)[: len(specs)]

    def _convert_out(self, index: int, value: object) -> object:
        if isinstance(value, np.ndarray):
            raise ArgumentError(f"out[{index}] is read-only")
        if found := self._borrow(value, f"out[{index}]"):
            return found
        spec = self.signature.results[index]
        raise ArgumentError(f"out[{index}]: expected a NumPy array {spec}, got {type(value).__name__}")

    def _check_out(self, out: tuple[object, ...]) -> None:
        """Strided arrays may interleave without sharing an element."""
        arrays = [(number, x) for number, x in enumerate(out) if isinstance(x, np.ndarray)]
        for (first, x), (second, y) in combinations(arrays, 2):
            if np.shares_memory(x, y):
                raise ArgumentError(
                    f"out[{first}] and out[{second}] share memory, so one result would be lost"
                )

    def _settle_loans(self, given: tuple[object, ...], results: tuple[object, ...]) -> None:
        from tensorkiln.runtime.device_arrays import settle_loans

        gpu = self._program.load().gpu
        assert gpu is not None
        settle_loans(gpu, given, results)


class DefaultEntry(Entry):
    """The only entry, or the one called "main", through which the others are reached by name."""

    __iter__ = None  # Or Python would count through `__getitem__`.

    def __init__(self, program: Program, session: _native.Session | None = None) -> None:
        super().__init__(program, None, session)
        self._entries: dict[str, Entry] = {}

    @property
    def entries(self) -> tuple[str, ...]:
        return tuple(entry.signature.name for entry in self._program.outline.entries)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __getitem__(self, name: str) -> Entry:
        if not isinstance(name, str) or name not in self._entries:
            self._program.entry_number(name)
            self._entries[name] = Entry(self._program, name, self._session)
        return self._entries[name]
