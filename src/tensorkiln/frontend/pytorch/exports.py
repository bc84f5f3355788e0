"""A `torch.export.ExportedProgram`, or the `.pt2` file of one, as a `Source`."""

from __future__ import annotations

import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tensorkiln.base.errors import CompileError
from tensorkiln.base.names import result_name
from tensorkiln.frontend.pytorch.arrays import as_array
from tensorkiln.frontend.pytorch.graphs import AtenModel, outputs, placeholders, spec_of
from tensorkiln.frontend.pytorch.mutation import is_effectively_pure
from tensorkiln.frontend.pytorch.symbols import SYMBOLIC, as_python
from tensorkiln.frontend.reading.source import Held, Source
from tensorkiln.frontend.refusals import UnsupportedError, listing

_SIZE_IN_GUARD = re.compile(r"L((?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]")


def read_export(program: Any, name: str) -> Source:
    """`program` may be a file's path or bytes."""
    if isinstance(program, str | bytes | bytearray):
        with _errors_as(f"{name} is damaged, or is from another version of PyTorch"):
            program = torch.export.load(
                io.FileIO(program) if isinstance(program, str) else io.BytesIO(program)
            )
    try:
        guards = _guards(program)
        if not is_effectively_pure(program.graph_module):
            with _errors_as(f"PyTorch cannot restate {name} without its changes in place"):
                program = program.run_decompositions({})
        return _source(program, name, guards)
    except UnsupportedError as error:
        raise CompileError(listing(name, [str(error)])) from None


@contextmanager
def _errors_as(problem: str) -> Iterator[None]:
    """PyTorch raises anything here, and logs a traceback too."""
    log = logging.getLogger("torch.export")
    was_disabled, log.disabled = log.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        reason = str(error.__context__ or error).strip().partition("\n")[0]
        raise CompileError(f"{problem}: {reason:.300}") from None
    finally:
        log.disabled = was_disabled


def _source(program: Any, name: str, guards: list[str]) -> Source:
    stored = program.state_dict | program.constants
    numbers: dict[object, int] = {}  # By where a weight lies, so that tied ones stay one.
    weights: list[tuple[Any, list[str]]] = []
    holders, given = {}, []
    for node, spec in zip(
        placeholders(program.graph_module), program.graph_signature.input_specs, strict=True
    ):
        if spec.kind is InputKind.USER_INPUT:
            given += [node] if isinstance(node.meta.get("val"), (torch.Tensor, *SYMBOLIC)) else []
        elif isinstance(weight := stored.get(spec.target), torch.Tensor) and not weight.is_meta:
            is_plain = weight.layout is torch.strided and type(weight.data) is torch.Tensor
            place = (
                (weight.data_ptr(), weight.dtype, weight.shape, weight.stride()) if is_plain else id(weight)
            )
            holders[node.name] = numbers.setdefault(place, len(weights))
            weights += [(weight, [])] * (holders[node.name] == len(weights))
            weights[holders[node.name]][1].append(spec.target)
        elif spec.kind is not InputKind.TOKEN:
            raise UnsupportedError(f"{spec.target or node.name} is not a tensor with data, nor a constant")

    specs, nodes = program.graph_signature.output_specs, outputs(program.graph_module)
    own, updated, changed = (
        [n for n, spec in enumerate(specs) if spec.kind in kinds]
        for kinds in (
            [OutputKind.USER_OUTPUT],
            [OutputKind.USER_INPUT_MUTATION],
            [OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION],
        )
    )
    names = dict(zip(own, map(result_name, _paths("result", program.call_spec.out_spec)), strict=True))
    names |= {n: specs[n].target for n in updated}
    returned = [n for n in (*own, *updated, *changed) if not isinstance(nodes[n], str | None)]
    model = AtenModel(
        program.graph_module,
        given,
        [spec_of(node.meta["val"], node.name) for node in given],
        returned,
        list(map(names.get, returned)),
        [spec_of(weight, each[0]) for weight, each in weights],
        holders,
        [(size, limits.lower, limits.upper) for size, limits in program.range_constraints.items()],
        guards,
    )
    first = {each: listed[0] for _, listed in weights for each in listed}
    return Source(
        model.identity(),
        name,
        constants=tuple(as_array(weight.to_dense()).reshape(-1).view(np.uint8).data for weight, _ in weights),
        held=tuple(Held(tuple(each), any(x in program.state_dict for x in each)) for _, each in weights),
        changes=tuple(first[specs[n].target] for n in changed),
        updates=tuple(specs[n].target for n in updated),
        model=model,
    )


def _guards(program: Any) -> list[str]:
    """What the export assumed beyond its ranges. It keeps that as Python, about the caller's arguments."""
    pairs = zip(placeholders(program.graph_module), program.graph_signature.input_specs, strict=True)
    examples = [node.meta.get("val") for node, spec in pairs if spec.kind is InputKind.USER_INPUT]
    positional, named = program.call_spec.in_spec.unflatten(range(len(examples)))
    signature = program.module_call_graph[0].signature
    names = [x for x in signature.forward_arg_names or () if x not in named]
    arguments = {**dict(zip(names, positional, strict=False)), **named}
    places = {_plain(pytree.keystr(path)): n for path, n in pytree.tree_leaves_with_path(arguments)}
    places |= {f"flat_args_{n}": n for n in range(len(examples))}

    def symbol(found: re.Match[str]) -> str:
        path = _plain(found[1])  # It starts with the name of a `**` parameter, if it lies in one.
        place = places.get(path, places.get(path.partition("_")[2]))
        if place is None:
            raise UnsupportedError(f"the export assumed something of {found[0]}, which is no argument's size")
        size = examples[place].shape[int(found[2])]
        text = str(size) if isinstance(size, int) else as_python(size.node.expr)
        return text if text.isalnum() else f"({text})"

    return [_SIZE_IN_GUARD.sub(symbol, guard) for guard in dict.fromkeys(program._guards_code)]


def _plain(path: str) -> str:
    return "_".join(re.findall(r"\w+", path))


def _paths(name: str, tree: Any) -> Iterator[str]:
    """Of each leaf of one of PyTorch's trees, as JAX would spell it."""
    children, context = [tree.child(n) for n in range(tree.num_children)], tree.context
    # A named tuple's context is its type, and a dataclass's is two lists, with its fields in the first.
    has_two_lists = is_dataclass(tree.type) and context and isinstance(context[0], list)
    keys = getattr(context, "_fields", context[0] if has_two_lists else context)
    is_named = isinstance(keys, list | tuple) and len(keys) == len(children)
    yield from [name] if tree.is_leaf() else ()
    for key, child in zip(keys if is_named else range(len(children)), children, strict=True):
        yield from _paths(f"{name}[{key!r}]", child)
