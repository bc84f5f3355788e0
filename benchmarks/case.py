"""A program and its inputs on disk: what an engine is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Case:
    program: Path
    inputs: Path
    # Donated inputs, each with the result that replaces it in the next call.
    carried: Mapping[int, int] = field(default_factory=dict)

    def read_program(self) -> str | bytes:
        """A file that an engine maps is given by its path."""
        if self.program.suffix == ".kiln":
            return str(self.program)
        return self.program.read_text() if self.program.suffix == ".mlir" else self.program.read_bytes()

    def read_inputs(self) -> list[np.ndarray]:
        with np.load(self.inputs) as arrays:
            return list(arrays.values())


def write_inputs(path: Path, arrays: Sequence[np.ndarray]) -> Path:
    np.savez(path, *arrays)
    return path
