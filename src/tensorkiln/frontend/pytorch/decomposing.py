"""Has PyTorch restate one use of an op that has no rule, which is far quicker than a whole program."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from tensorkiln.frontend.pytorch.gradients import GRADIENTS
from tensorkiln.frontend.pytorch.mutation import is_effectively_pure
from tensorkiln.frontend.pytorch.symbols import SYMBOLIC, as_python
from tensorkiln.frontend.refusals import UnsupportedError

TRACED = (torch.Tensor, *SYMBOLIC)


def describe(example: Any) -> object:
    """Equal for examples that trace alike."""
    if isinstance(example, torch.Tensor):
        strides = example.stride() if example.layout is torch.strided else ()
        return str(example.dtype), describe(example.shape), describe(strides)
    if isinstance(example, list | tuple):
        return tuple(map(describe, example))
    return as_python(example.node.expr) if isinstance(example, SYMBOLIC) else repr(example)


class Decompositions:
    def __init__(self) -> None:
        self._graphs: dict[object, Any] = {}

    def find(self, op: Any, arguments: Any, options: Any) -> Any:
        """A module that takes the `TRACED` leaves of these examples."""
        leaves, tree = pytree.tree_flatten((arguments, options))
        key = op, describe(leaves), tree
        if key not in self._graphs:
            self._graphs[key] = _trace(_definition(op), leaves, tree)
        return self._graphs[key]


def _definition(op: Any) -> Callable[..., Any]:
    """What eager PyTorch itself runs, if that is other ops; or else its reference."""
    if op in GRADIENTS:
        return GRADIENTS[op]
    has_kernel = op.has_kernel_for_dispatch_key(torch.DispatchKey.CPU)
    if op._can_decompose() and not (has_kernel and op in decomposition_table):
        return op.decompose  # type: ignore[no-any-return]
    if op not in decomposition_table:
        raise UnsupportedError("this op is not supported")
    return decomposition_table[op]  # type: ignore[no-any-return]


def _trace(definition: Callable[..., Any], leaves: list[Any], tree: Any) -> Any:
    def function(*traced: Any) -> Any:
        supply = iter(traced)
        arguments, options = tree.unflatten([next(supply) if isinstance(x, TRACED) else x for x in leaves])
        results = definition(*(list(x) if isinstance(x, list) else x for x in arguments), **options)
        if results is NotImplemented:
            raise UnsupportedError("this op is not supported")
        return pytree.tree_leaves(results)

    mode = detect_fake_mode(leaves) or FakeTensorMode(allow_non_fake_inputs=True)
    unbacked = mode.shape_env.ignore_fresh_unbacked_symbols if mode.shape_env else nullcontext
    trace = partial(make_fx, _allow_non_fake_inputs=True)
    with mode, enable_python_dispatcher(), torch.no_grad(), unbacked(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The export has given them already.
        # Each operand is a tensor of its own, or one that is given twice would be traced as one.
        examples = [x.detach() if isinstance(x, torch.Tensor) else x for x in leaves if isinstance(x, TRACED)]
        module = trace(function)(*examples)
        if not is_effectively_pure(module):
            module = trace(torch.func.functionalize(module))(*examples)
    return module
