"""Matrix products and determinants."""

from __future__ import annotations

from tensorkiln.frontend.onnx.rules.elementwise import activation
from tensorkiln.frontend.onnx.table import Op, require, rule
from tensorkiln.frontend.ops.linalg.lu import determinant_factors, lu
from tensorkiln.frontend.ops.movement import move_axis, swap_axes
from tensorkiln.frontend.ops.products import einsum, matmul
from tensorkiln.frontend.ops.reductions import reduce
from tensorkiln.frontend.ops.tensor import Tensor
from tensorkiln.ir.index import product


@rule("MatMul")
def _matmul(op: Op, a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b, a.dtype)


@rule("Einsum")
def _einsum(op: Op, *xs: Tensor) -> Tensor:
    return einsum(op["equation"], xs, xs[0].dtype)


def oriented(op: Op, x: Tensor, side: str) -> Tensor:
    x = move_axis(x, 0, -2) if op.get(f"transBatch{side}") else x
    return swap_axes(x, -1, -2) if op.get(f"trans{side}") and x.rank > 1 else x


def _scaled(x: Tensor, factor: float) -> Tensor:
    require(x.dtype.is_float or factor.is_integer(), "for integers, alpha and beta must be whole")
    return x if factor == 1 else x * factor


@rule("Gemm", "com.microsoft.FusedMatMul", "com.microsoft.FusedGemm")
def _gemm(op: Op, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    dtype = a.dtype.wide
    y = _scaled(matmul(oriented(op, a, "A"), oriented(op, b, "B"), dtype), op.get("alpha", 1.0))
    if c is not None and op.get("beta") != 0:
        y += _scaled(c.to(dtype), op.get("beta", 1.0)).broadcast(y.shape)
    if name := op.get("activation"):
        given = ([op[key]] if key in op.attributes else [] for key in ("activation_alpha", "activation_beta"))
        y = activation(name, *given)(y)
    return y.to(a.dtype)


@rule("Det", is_wide=True)
def _determinant(op: Op, x: Tensor) -> Tensor:
    *batch, rows, columns = x.shape
    op.builder.sizes.require_equal(rows, columns)
    sign, diagonal = determinant_factors(*lu(x.reshape((product(batch), rows, rows)), rows))
    return (sign * reduce(diagonal, "mul", [1])).reshape(batch)
