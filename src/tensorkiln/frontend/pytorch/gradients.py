"""Gradients for which PyTorch has only kernels, found by differentiating a definition in other ops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table

_ATEN: Any = torch.ops.aten


def _pulled_back(slope: Any, function: Callable[..., Any], *operands: Any) -> Any:
    return torch.func.vjp(function, *operands)[1](slope)


def _of_grid_sample(slope: Any, x: Any, grid: Any, *options: Any) -> Any:
    sample = decomposition_table[_ATEN.grid_sampler_2d.default]
    return _pulled_back(slope, lambda x, grid: sample(x, grid, *options[:3]), x, grid)


def _of_padding(op: Any, slope: Any, x: Any, padding: Any) -> Any:
    return _pulled_back(slope, lambda x: decomposition_table[op](x, padding), x)


def _of_distances(slope: Any, left: Any, right: Any, p: float, distances: Any) -> Any:
    def measure(left: Any) -> Any:
        return torch.linalg.vector_norm(left.unsqueeze(-2) - right.unsqueeze(-3), p, -1)

    return _pulled_back(slope, measure, left.expand(*slope.shape[:-1], -1))


GRADIENTS: dict[Any, Callable[..., Any]] = {
    _ATEN.grid_sampler_2d_backward.default: _of_grid_sample,
    _ATEN._cdist_backward.default: _of_distances,
    **{
        getattr(_ATEN, f"{name}_backward").default: partial(_of_padding, getattr(_ATEN, name).default)
        for name in ("replication_pad1d", "replication_pad2d", "replication_pad3d")
    },
}
