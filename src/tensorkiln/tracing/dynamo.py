"""The back end of `torch.compile`. AOTAutograd hands it a graph for inference, or one for each direction."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import unset_fake_temporarily

from tensorkiln.base.dtypes import DType
from tensorkiln.base.errors import CompileError
from tensorkiln.base.signature import ArraySpec
from tensorkiln.frontend.pytorch.arrays import as_array, from_numpy
from tensorkiln.frontend.pytorch.graphs import AtenModel, outputs, placeholders, spec_of
from tensorkiln.frontend.pytorch.symbols import SYMBOLIC
from tensorkiln.frontend.reading.source import Source
from tensorkiln.frontend.refusals import UnsupportedError, listing
from tensorkiln.pipeline.compiling import compile

_NAME = "<torch.compile graph>"
_LENGTH = ArraySpec(DType.BOOL, (None, 0))  # An integer that may be a size is passed as one.

Inputs = Sequence[Any]


def backend(
    module: Any, examples: Inputs, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    """`options` are those of `tk.compile`. There is only one `mode`."""
    return aot_autograd(fw_compiler=partial(_compile_graph, options or {}))(module, examples)


def _compile_graph(options: Mapping[str, Any], module: Any, _: Inputs) -> Callable[[Inputs], list[Any]]:
    nodes, results = placeholders(module), outputs(module)
    given = [node for node in nodes if isinstance(node.meta.get("val"), (torch.Tensor, *SYMBOLIC))]
    views = [_without_computing(result, nodes) for result in results]
    returned = [position for position, view in enumerate(views) if view is None]
    taken, made = [node.meta["val"] for node in given], [results[n].meta["val"] for n in returned]
    if others := {str(x.device) for x in (*taken, *made) if isinstance(x, torch.Tensor)} - {"cpu"}:
        raise CompileError(f"the torch.compile back end takes CPU tensors, but one is on {others.pop()}")
    argument_orders, result_orders = (
        {n: order for n, x in enumerate(each) if (order := _memory_order(x))} for each in (taken, made)
    )
    try:
        specs = [_spec(x, argument_orders.get(n)) for n, x in enumerate(taken)]
    except UnsupportedError as error:
        raise CompileError(listing(_NAME, [str(error)])) from None
    is_random = _may_draw(module)
    sizes = {
        size.node.expr: size for x in taken for size in getattr(x, "shape", ()) if isinstance(size, SYMBOLIC)
    }
    model = AtenModel(
        module,
        given,
        specs + [ArraySpec(DType.I64, ())] * is_random,
        returned,
        [None] * len(returned),
        ranges=[(expression, _least(size), np.inf) for expression, size in sizes.items()],
        argument_orders=argument_orders,
        result_orders=result_orders,
    )
    with unset_fake_temporarily():  # The graph's constants are real.
        executable = compile(Source(model.identity(), _NAME, model=model), **options)
    readers = [(nodes.index(x), _reader(specs[n], argument_orders.get(n))) for n, x in enumerate(given)]
    writers = [_writer(x, result_orders.get(n)) for n, x in enumerate(made)]

    def run(inputs: Inputs) -> list[Any]:
        arrays = [read(inputs[position]) for position, read in readers]
        seed = [int(torch.randint(-(2**63), 2**63 - 1, ()))] if is_random else []
        computed = (write(x) for write, x in zip(writers, executable(*arrays, *seed), strict=True))
        return [view(inputs) if view else next(computed) for view in views]

    run._boxed_call = True  # type: ignore[attr-defined]  # It takes its inputs as one list.
    return run


def _without_computing(result: Any, nodes: Sequence[Any]) -> Callable[[Inputs], Any] | None:
    """A result that is an input or a view of one, as a weight that is saved for the gradients is."""
    if not isinstance(result, torch.fx.Node):
        return lambda _: result
    if result.op == "placeholder":
        position = nodes.index(result)
        return lambda inputs: inputs[position]
    is_view = getattr(result.target, "is_view", False) and len(result.all_input_nodes) == 1
    if is_view and (viewed := _without_computing(result.args[0], nodes)):
        return lambda inputs: result.target(viewed(inputs), *result.args[1:], **result.kwargs)
    return None


def _may_draw(module: Any) -> bool:
    ops = (node.target for x in module.modules() if hasattr(x, "graph") for node in x.graph.nodes)
    return any(
        torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and "attention" not in str(op)
        for op in ops
    )


def _memory_order(example: Any) -> list[int] | None:
    """Unless it is the usual one. Tensors are read and written as they lie, channels-last ones too."""
    if not isinstance(example, torch.Tensor):
        return None
    strides = [n if isinstance(n, int) else n.node.hint or 0 for n in example.stride()]
    moving = [axis for axis, size in enumerate(example.shape) if str(size) != "1" and strides[axis]]
    supply = iter(sorted(moving, key=lambda axis: -strides[axis]))
    order = [next(supply) if axis in moving else axis for axis in range(example.ndim)]
    return None if order == sorted(order) else order


def _least(size: Any) -> Any:
    return size.node.shape_env.bound_sympy(size.node.expr).lower


def _spec(example: Any, order: Sequence[int] | None) -> ArraySpec:
    if isinstance(example, torch.SymInt) and (example.node.hint or 0) >= 0:
        torch._check(example >= 0)  # With a negative one, Dynamo compiles again.
        return _LENGTH
    return spec_of(example.permute(order) if order else example, None)


def _reader(spec: ArraySpec, order: Sequence[int] | None) -> Callable[[Any], Any]:
    def read(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return as_array(x.permute(order) if order else x)
        if x is None:  # A token, which orders effects.
            return np.empty(0, spec.dtype.numpy)
        return np.empty((x, 0), bool) if spec is _LENGTH else x

    return read


def _writer(example: Any, order: Sequence[int] | None) -> Callable[[Any], Any]:
    if not isinstance(example, torch.Tensor):
        return np.ndarray.item
    dtype, back = example.dtype, order and [order.index(axis) for axis in range(len(order))]
    return lambda array: from_numpy(array, dtype).permute(back) if back else from_numpy(array, dtype)
