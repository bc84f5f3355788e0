"""What `run` and `bench` call: one entry of a file, with its weights and its state."""

from collections.abc import Sequence

import click

from tensorkiln.base.errors import ArgumentError, Error, LoadError
from tensorkiln.base.names import quoted
from tensorkiln.base.signature import Outline
from tensorkiln.cli import array_files, matching, text
from tensorkiln.cli.array_files import Array
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.programs import Weights


class Callee:
    """If the file has state, the entry runs in a session of its own."""

    def __init__(
        self, executable: Executable, name: str | None, weights: Weights | None, start: dict[str, Array]
    ) -> None:
        outline = executable._program.outline
        if name is None and len(executable.entries) > 1 and "main" not in executable:
            raise Error(f"name one of the entries with --entry: {quoted(executable.entries)}")
        spec = outline.entries[executable._program.entry_number(name)]
        if weights is None and outline.weights:
            names = quoted(list(executable.external_weights), 4)
            raise LoadError(f"the program has external weights, so give --weights FILE with {names}")
        executable._load(weights)
        self.executable, self._start, self._updates = executable, start, spec.updates
        self.result_specs = spec.signature.results
        self.changed_state = [outline.state[position] for position in spec.writes]
        self._session = executable.session() if outline.state else None
        self.entry = (executable if self._session is None else self._session)[spec.signature.name]
        self._write_start()

    def run(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        """The results, and then the new values of the arguments that it changes in place."""
        own = [x.copy() if position in self._updates else x for position, x in enumerate(arrays)]
        return (*self.entry(*own), *(own[position] for position in self._updates))

    def restart(self) -> None:
        if self._session is not None:
            self._session.reset()
        self._write_start()

    def read_state(self, name: str | None) -> Array:
        assert self._session is not None and name is not None
        return self._session.state[name]

    def _write_start(self) -> None:
        if self._session is not None:
            self._session.state.update(self._start)


def read_weights(outline: Outline, path: str | None) -> Weights | None:
    """The runtime reads a .safetensors file itself, with no copy."""
    if path is None or array_files.is_safetensors_file(path):
        return path
    specs = {name: x.spec for x in outline.weights for name in (x.spec.name, *x.aliases)}
    return {
        name: array_files.as_meant(array, specs[name].dtype) if name in specs else array
        for name, array in array_files.read_named(path).items()
    }


def state_names(outline: Outline, flag: str) -> list[str]:
    if not outline.state:
        raise Error(f"{flag} is for a program with state, and this has none")
    return [spec.name or "" for spec in outline.state]


def read_state(outline: Outline, path: str | None) -> dict[str, Array]:
    if path is None:
        return {}
    names, positions = state_names(outline, "--state"), matching.positions_by_spelling(outline.state)
    found: dict[str, Array] = {}
    for spelling, array in array_files.read_named(path).items():
        if spelling not in positions:
            raise ArgumentError(f"{spelling!r:.200} in {path} is no state; the names are {quoted(names)}")
        if (name := names[positions[spelling]]) in found:
            raise ArgumentError(f"{path} holds the state {quoted([name])} twice")
        array = array_files.as_meant(array, outline.state[positions[spelling]].dtype)
        found[name] = matching.by_value(array)
    if missing := [name for name in names if name not in found]:
        warning = f"Warning: the state {quoted(missing)} is not in {path}, and keeps its initial value"
        click.echo(text.printable(warning), err=True)
    return found
