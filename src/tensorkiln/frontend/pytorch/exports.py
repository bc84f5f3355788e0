"""A `torch.export.ExportedProgram`, or the `.pt2` file of one, as a `Source`."""

from __future__ import annotations

import copy
import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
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
        file = io.FileIO(program) if isinstance(program, str) else io.BytesIO(program)
        with file, _errors_as(f"{name} is damaged, or is from another version of PyTorch"):
            program = torch.export.load(file)
    try:
        guards = _guards(program)
        if not is_effectively_pure(program.graph_module) or _has_transforms(program.graph_module):
            with _errors_as(f"PyTorch cannot restate {name} in plain, pure ops"):
                program = _without_aliases(program).run_decompositions({})
        return _source(program, name, guards)
    except UnsupportedError as error:
        raise CompileError(listing(name, [str(error)])) from None


def _has_transforms(module: Any) -> bool:
    """Whether it uses `vmap`, `grad` or the like, whose markers an export keeps."""
    graphs = (x.graph for x in module.modules() if isinstance(x, torch.fx.GraphModule))
    homes = (getattr(node.target, "__module__", None) or "" for graph in graphs for node in graph.nodes)
    return any("functorch" in home for home in homes)


def _without_aliases(program: Any) -> Any:
    """A buffer that is also reached through a plain object, as a cache is, is exported as a constant too.

    PyTorch cannot restate changes to such a pair. This gives a program that has only the buffer.
    """
    specs = program.graph_signature.input_specs
    stored = program.state_dict | program.constants
    buffers = {_memory(stored[x.target]): x.arg.name for x in specs if x.kind is InputKind.BUFFER}
    constants = (x for x in specs if x.kind is InputKind.CONSTANT_TENSOR)
    twins = {x.arg.name: twin for x in constants if (twin := buffers.get(_memory(stored[x.target])))}
    if not twins:
        return program
    module = torch.fx.GraphModule(program.graph_module, copy.deepcopy(program.graph))
    module.meta, nodes = program.graph_module.meta, {node.name: node for node in placeholders(module)}
    for name, twin in twins.items():
        nodes[name].replace_all_uses_with(nodes[twin])
        module.graph.erase_node(nodes[name])
    module.recompile()
    signature = replace(program.graph_signature, input_specs=[x for x in specs if x.arg.name not in twins])
    kept = {spec.target for spec in signature.input_specs}
    return program._update(
        module, signature, constants={n: x for n, x in program.constants.items() if n in kept}
    )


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
            holders[node.name] = numbers.setdefault(_memory(weight), len(weights))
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


def _memory(weight: Any) -> object:
    """Equal for tensors that read the same memory in the same way."""
    if weight.layout is not torch.strided or type(weight.data) is not torch.Tensor:
        return id(weight)
    return weight.data_ptr(), weight.dtype, weight.shape, weight.stride(), weight.is_conj(), weight.is_neg()


def _guards(program: Any) -> list[str]:
    """What the export assumed beyond its ranges. It keeps that as Python, about the caller's arguments."""
    pairs = zip(placeholders(program.graph_module), program.graph_signature.input_specs, strict=True)
    examples = [node.meta.get("val") for node, spec in pairs if spec.kind is InputKind.USER_INPUT]
    positional, named = program.call_spec.in_spec.unflatten(range(len(examples)))
    signature = program.module_call_graph[0].signature
    names = [x for x in signature.forward_arg_names or () if x not in named]
    arguments = {**dict(zip(names, positional, strict=False)), **named}
    places = {_steps(pytree.keystr(path)): n for path, n in pytree.tree_leaves_with_path(arguments)}
    places |= {("flat_args", str(n)): n for n in range(len(examples))}

    def symbol(found: re.Match[str]) -> str:
        path = _steps(found[1])
        # The signature has `args_0` for `*args`, and no name for `**kwargs`.
        spellings = path, ("_".join(path[:2]), *path[2:]), path[1:]
        place = next((places[each] for each in spellings if each in places), None)
        if place is None:
            raise UnsupportedError(f"the export assumed something of {found[0]}, which is no argument's size")
        size = examples[place].shape[int(found[2])]
        text = str(size) if isinstance(size, int) else as_python(size.node.expr)
        return text if text.isalnum() else f"({text})"

    return [_SIZE_IN_GUARD.sub(symbol, guard) for guard in dict.fromkeys(program._guards_code)]


def _steps(path: str) -> tuple[str, ...]:
    """`['a'][0].b` has three."""
    return tuple(key.strip("'\"") or field for key, field in re.findall(r"\[([^\]]+)\]|\.(\w+)", path))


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
