"""Turns whatever a caller hands over into bytes that determine a program. No jaxlib is imported here."""

from __future__ import annotations

import hashlib
import importlib.util
import io
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Protocol

import numpy as np

from tensorkiln.base.dtypes import BY_NUMPY_NAME, DType
from tensorkiln.base.errors import CompileError
from tensorkiln.base.installing import lacking
from tensorkiln.base.memory import require_memory
from tensorkiln.base.options import ShapeOptions
from tensorkiln.base.signature import ArraySpec
from tensorkiln.frontend.reading.jax_internals import key_shape, lowering_facts
from tensorkiln.frontend.reading.program_text import Weights, read_text
from tensorkiln.frontend.reading.serialized_export import BYTECODE_MAGIC, may_be_export, read_export

if TYPE_CHECKING:
    from tensorkiln.frontend.ops.tensor import Tensor
    from tensorkiln.frontend.shapes.checked_builder import CheckedBuilder

_LONGEST_PATH = 4096
_BLOCK_BYTES = 1 << 20
_ZIP_MAGIC = b"PK\3\4"
_PT2_MEMBERS = ("archive_format", "serialized_exported_program.json")  # Since PyTorch 2.8, and before.
_LARGE_BYTES = 32 << 20


class Model(Protocol):
    """What a front end that reads no MLIR makes of its source."""

    arguments: Sequence[ArraySpec]
    held: Sequence[ArraySpec]  # Of each of the source's constants.
    result_names: Sequence[str | None]  # Once it is translated.

    def translate(self, builder: CheckedBuilder, arguments: list[Tensor], held: list[Tensor]) -> list[Tensor]:
        """It may be called again and again, as more is learnt of the sizes. Raises `RefusalsError`."""


class Held(NamedTuple):
    """An array that a model holds."""

    names: tuple[str, ...]  # Several if it is tied.
    is_weight: bool  # Whether it is in the model's saved weights.


@dataclass
class Source:
    """A program as UTF-8 text or MLIR bytecode, with what JAX keeps outside the module."""

    data: bytes = field(repr=False)
    name: str = field(compare=False)  # For messages only.
    unused: tuple[tuple[int, ArraySpec], ...] = ()  # Arguments that the module dropped, by position.
    platform: int | None = None  # The platform index to pick in a multi-platform export.
    constants: tuple[bytes | memoryview, ...] = field(default=(), repr=False)  # Of the leading arguments.
    is_from_jax: bool = field(default=False, compare=False)  # Made in this process, so not damaged.
    is_hosted: bool = False  # It will run only in this process, and so may call Python and foreign handlers.
    folder: str = field(default="", compare=False)  # What the paths of its objects are relative to.
    weights: Weights = field(default_factory=dict, repr=False)  # Those that were taken out of the text.
    held: tuple[Held, ...] = ()  # What each of `constants` is, if that is known.
    changes: tuple[str, ...] = ()  # The last results are new values of the held arrays of these names.
    updates: tuple[str, ...] = ()  # Those before them are new values of the arguments of these names.
    # If it is no MLIR, `data` only identifies it, and its constants may be views of the caller's arrays.
    model: Model | None = field(default=None, compare=False, repr=False)
    # If any is unused: for each argument, which of the function's it lies in, and where within that.
    paths: tuple[tuple[int | str, str], ...] = ()

    @property
    def parts(self) -> tuple[bytes | memoryview, ...]:
        return (self.data, *self.constants, *self.weights.values())

    @property
    def is_large(self) -> bool:
        """Whether copies of `data` matter."""
        return len(self.data) > _LARGE_BYTES

    @property
    def may_list_objects(self) -> bool:
        return self.model is None and b".objects" in self.data

    def take_data(self) -> bytes:
        """A large source lets go of its data, to make room for the module, and so is parsed only once."""
        data = self.data
        assert data, "a large source was parsed twice"
        if self.is_large:
            self.data = b""
        return data

    def digest(self) -> str:
        """Equal for sources that import as the same Graph."""
        parts = self.parts
        names = list(self.weights), self.held, self.changes, self.updates, self.paths
        facts = self.unused, self.platform, self.is_hosted, names, [len(part) for part in parts]
        digest = hashlib.sha256(repr(facts).encode())
        for part in parts:
            digest.update(part)
        return digest.hexdigest()


class EntrySource(NamedTuple):
    name: str | None  # None for its function's.
    source: Source
    function: str | None
    shapes: ShapeOptions


def read_source(source: object) -> Source:
    """Takes program text, a path, bytes of any supported format, or a JAX `Lowered` or `Exported`."""
    if isinstance(source, Source):
        return source
    if isinstance(source, os.PathLike) or (isinstance(source, str) and _is_path(source)):
        return _from_file(os.fsdecode(source))
    if isinstance(source, str):
        starts = range(0, len(source), _BLOCK_BYTES)
        return _from_blocks(
            (source[at : at + _BLOCK_BYTES].encode(errors="replace") for at in starts), "<text>"
        )
    if isinstance(source, bytes | bytearray | memoryview):
        return _from_bytes(bytes(source) if isinstance(source, memoryview) else source, "<bytes>")
    if hasattr(source, "mlir_module_serialized"):
        return _from_exported(source)
    if hasattr(source, "compiler_ir"):
        return _from_lowered(source)
    if hasattr(source, "graph_signature"):
        return _from_pytorch(source, "<PyTorch program>")
    if hasattr(source, "opset_import"):
        return _from_onnx(source, "<ONNX model>")
    hint = "; call `.lower(*arguments)` on it first" if hasattr(source, "lower") else ""
    if hasattr(source, "state_dict"):
        hint = "; pass `torch.export.export(module, example_arguments)`"
    raise CompileError(
        f"cannot compile a {type(source).__name__}: expected program text, a path, bytes, "
        f"a JAX Lowered or Exported, a PyTorch ExportedProgram or an ONNX ModelProto{hint}"
    )


def _is_path(text: str) -> bool:
    if len(text) > _LONGEST_PATH or "\n" in text or not text.strip():
        return False
    return "{" not in text or os.path.exists(text)  # Every program has a brace.


def _from_file(path: str) -> Source:
    try:
        with open(path, "rb") as file:
            start = file.peek(len(_ZIP_MAGIC))
            if start.startswith(_ZIP_MAGIC) and file.seekable() and _is_pt2(path):
                return _from_pytorch(path, path)
            if path.lower().endswith(".onnx") or _is_onnx(start):
                return _from_onnx(file.read(), path, os.path.dirname(path))
            return replace(read_stream(file, path), folder=os.path.dirname(path))
    except (OSError, ValueError) as error:
        raise CompileError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_stream(file: BinaryIO, name: str) -> Source:
    """The file need not be one that can seek, or that ends."""
    return _from_blocks(_blocks(file, name), name)


def _blocks(file: BinaryIO, name: str) -> Iterator[bytes]:
    size = 0
    while block := file.read(_BLOCK_BYTES):
        yield block
        size += len(block)
        if size % _LARGE_BYTES == 0:  # Even hexadecimal weights will need this much more.
            require_memory(size // 2, f"reading {name}")


def _from_blocks(blocks: Iterator[bytes], name: str) -> Source:
    start = next(blocks, b"")
    if (
        not start.startswith((BYTECODE_MAGIC, _ZIP_MAGIC))
        and not may_be_export(start)
        and not _is_onnx(start)
    ):
        return _from_text(start, blocks, name)
    whole = io.BytesIO()
    whole.write(start)
    whole.writelines(blocks)
    return _from_bytes(whole.getvalue(), name)


def _from_bytes(data: bytes | bytearray, name: str) -> Source:
    if data.startswith(BYTECODE_MAGIC):
        return Source(bytes(data), name)
    if data.startswith(_ZIP_MAGIC) and _is_pt2(io.BytesIO(data)):
        return _from_pytorch(data, name)
    if _is_onnx(data):
        return _from_onnx(bytes(data), name)
    if export := read_export(data, name):
        unused = _unused(export.arguments, export.kept)
        return Source(
            export.module, name, unused, _platform(export.platforms), paths=export.paths if unused else ()
        )
    blocks = (bytes(data[at : at + _BLOCK_BYTES]) for at in range(0, len(data), _BLOCK_BYTES))
    return _from_text(next(blocks, b""), blocks, name)


def _is_pt2(file: str | BinaryIO) -> bool:
    import zipfile

    try:
        with zipfile.ZipFile(file) as archive:
            return any(name.endswith(_PT2_MEMBERS) for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError):
        return False


def _is_onnx(start: bytes | bytearray) -> bool:
    """A protobuf that starts with a small `ir_version`, and then another field."""
    return len(start) > 2 and start[0] == 8 and 0 < start[1] < 64 and start[2] >= 16


def _from_text(start: bytes, rest: Iterable[bytes], name: str) -> Source:
    text, weights = read_text(start, rest, name)
    return Source(text, name, weights=weights)


def _platform(platforms: Sequence[str]) -> int | None:
    return platforms.index("cpu") if "cpu" in platforms and len(platforms) > 1 else None


def _unused(arguments: Sequence[ArraySpec], kept: Collection[int]) -> tuple[tuple[int, ArraySpec], ...]:
    return tuple((position, spec) for position, spec in enumerate(arguments) if position not in kept)


def _spec(abstract: Any) -> ArraySpec:
    shape = tuple(size if isinstance(size, int) else None for size in abstract.shape)
    if words := key_shape(abstract.dtype):
        return ArraySpec(DType.U32, (*shape, *words))
    return ArraySpec(BY_NUMPY_NAME.get(abstract.dtype.name, DType.BOOL), shape)  # float0 is lowered as bool.


def _from_exported(exported: Any) -> Source:
    unused = _unused([_spec(abstract) for abstract in exported.in_avals], set(exported.module_kept_var_idx))
    name = f"<export of {exported.fun_name}>"
    data, paths = bytes(exported.mlir_module_serialized), _paths(exported.in_tree) if unused else ()
    return Source(data, name, unused, _platform(exported.platforms), is_from_jax=True, paths=paths)


def _paths(tree: Any) -> tuple[tuple[int | str, str], ...]:
    from jax import tree_util

    paths = (path for path, _ in tree_util.tree_leaves_with_path(tree.unflatten(range(tree.num_leaves))))
    return tuple(
        (top.key if kind.idx else top.idx, tree_util.keystr(tuple(rest))) for kind, top, *rest in paths
    )


def _from_pytorch(program: Any, name: str) -> Source:
    """`program` may be a `.pt2` file's bytes or path."""
    if importlib.util.find_spec("torch") is None:
        raise CompileError(lacking(f"compiling {name}", "PyTorch", "torch"))
    from tensorkiln.frontend.pytorch.exports import read_export

    return read_export(program, name)


def _from_onnx(model: Any, name: str, folder: str | None = None) -> Source:
    """`model` may be a file's bytes. Without a folder, it can have no external data."""
    if importlib.util.find_spec("onnx") is None:
        raise CompileError(lacking(f"compiling {name}", "onnx", "onnx"))
    from tensorkiln.frontend.onnx.reading import read_onnx

    return read_onnx(model, name, folder)


def _from_lowered(lowered: Any) -> Source:
    bytecode = io.BytesIO()
    lowered.compiler_ir("stablehlo").operation.write_bytecode(bytecode)
    arrays, kept, names = lowering_facts(lowered)
    constants = tuple(np.asarray(array).tobytes() for array in arrays)
    arguments = [_spec(info) for info in lowered.in_tree.flatten_up_to(lowered.args_info)]
    if names is not None:
        own = names[len(names) - len(arguments) :]
        arguments = [replace(spec, name=name or None) for spec, name in zip(arguments, own, strict=True)]
    unused = _unused(arguments, {position - len(constants) for position in kept})
    return Source(bytecode.getvalue(), "<lowered function>", unused, constants=constants, is_from_jax=True)
