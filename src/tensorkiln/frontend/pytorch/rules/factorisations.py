"""`torch.linalg`'s factorisations and solvers. A matrix that fails has NaN or infinity in its results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.arithmetic import clamp, compute
from tensorkiln.frontend.ops.linalg import lu, qr, spectra, triangular
from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.linalg.eig import eig
from tensorkiln.frontend.ops.loops import loop, repeat
from tensorkiln.frontend.ops.movement import triangle, unsqueeze
from tensorkiln.frontend.ops.reductions import reduce
from tensorkiln.frontend.ops.tensor import Tensor, common_shape, size_as, sizes_of, where
from tensorkiln.frontend.pytorch.table import Call, Rule, Rules
from tensorkiln.ir.index import Index, maximum, minimum, product

RULES = Rules()

_TAYLOR_TERMS = 18  # Enough for f64, at a norm of 1.
# These have results other than zeros for a matrix with no elements.
_OF_EMPTY_MATRICES = {"_linalg_det", "_linalg_slogdet", "_linalg_svd", "linalg_qr", "linalg_lu", "lu_unpack"}
_OF_EMPTY_MATRICES |= {"ormqr", "linalg_householder_product"}


def _batched(*names: str, ranks: tuple[int, ...] = (2,)) -> Callable[[Rule], Rule]:
    """The rule sees one batch axis, and then so many more axes, in each of its first operands."""

    def register(rule: Rule) -> Rule:
        def wrapped(call: Call, *given: Any, **options: Any) -> list[Tensor]:
            pairs = [(x.widened(), x.rank - rank) for x, rank in zip(given, ranks, strict=False)]
            batch = common_shape([x.shape[:split] for x, split in pairs])
            flat = [
                x.broadcast(batch + x.shape[n:]).reshape((product(batch), *x.shape[n:])) for x, n in pairs
            ]
            is_empty = any(0 in x.shape for x in flat) and call.name not in _OF_EMPTY_MATRICES
            shapes = list(map(call.shape_of, range(len(call.results))))
            found = [None] * len(shapes) if is_empty else rule(call, *flat, *given[len(ranks) :], **options)
            return [
                call.zeros(n) if x is None or 0 in shape else _unbatched(x, batch, shape)
                for n, (x, shape) in enumerate(zip(found, shapes, strict=False))
            ]

        RULES.add(*names)(wrapped)
        return wrapped

    return register


def _unbatched(x: Tensor, batch: tuple[Index, ...], shape: tuple[Index, ...]) -> Tensor:
    """A result that depends on one operand alone lacks the batch axes that came from another."""
    x = x.reshape((*batch, *x.shape[1:]))
    for axis, size in enumerate((1,) * (x.rank - len(shape)) + shape):
        x = x.slice(axis, 0, 1) if size == 1 else x
    return x.reshape(shape)


def _steps(a: Tensor) -> Index:
    return sizes_of(a).simplify(minimum(*a.shape[1:]))


def _factored(a: Tensor) -> list[Tensor]:
    """As LAPACK gives them: both factors, pivots from 1, and the first zero on the diagonal."""
    factors, pivots = lu.lu(a, _steps(a))
    return [factors, pivots + 1, m.first_true(m.diagonal(factors, _steps(a)).equal(0))]


def _solved(
    factors: Tensor, pivots: Tensor, b: Tensor, is_left: bool = True, is_adjoint: bool = False
) -> Tensor:
    if not is_left:
        return m.adjoint(_solved(factors, pivots, m.adjoint(b), True, not is_adjoint))
    order = lu.permutation(pivots - 1, factors.shape[1])
    if not is_adjoint:
        middle = triangular.solve(factors, m.pick(b, 1, order), is_lower=True, is_unit=True)
        return triangular.solve(factors, middle, is_lower=False, is_unit=False)
    middle = triangular.solve(m.adjoint(factors), b, is_lower=True, is_unit=False)
    x = triangular.solve(m.adjoint(factors), middle, is_lower=False, is_unit=True)
    return m.pick(x, 1, m.sort_order(order, "lt")[1])


@_batched("linalg_lu_factor_ex")
def lu_factor(call: Call, a: Tensor, **_: Any) -> list[Tensor]:
    return _factored(a)


def _unpacked(factors: Tensor, pivots: Tensor) -> list[Tensor]:
    (_, rows, columns), steps = factors.shape, _steps(factors)
    order = unsqueeze(lu.permutation(pivots - 1, rows), 1)
    lower = triangle(m.corner(factors, rows, steps), -1, True) + m.identity(factors, rows, steps)
    upper = triangle(m.corner(factors, steps, columns), 0, False)
    return [m.positions(factors, 1).equal(order), lower, upper]


_batched("linalg_lu")(lambda call, a, **_: _unpacked(*_factored(a)[:2]))
_batched("lu_unpack", ranks=(2, 1))(lambda call, factors, pivots, *_: _unpacked(factors, pivots))


@_batched("linalg_lu_solve", ranks=(2, 1, 2))
def lu_solve(
    call: Call, factors: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False
) -> Any:
    return [_solved(factors, pivots, b, left, adjoint)]


@_batched("linalg_inv_ex")
def inverse(call: Call, a: Tensor, check_errors: bool = False) -> list[Tensor]:
    factors, pivots, info = _factored(a)
    return [_solved(factors, pivots, m.identity(a, *a.shape[1:])), info]


@_batched(ranks=(2, 2))
def _solve(call: Call, a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> list[Tensor]:
    factors, pivots, info = _factored(a)
    x = _solved(factors, pivots, b, left)
    return [x.take(2, 0) if _is_vector(call) else x, factors, pivots, info]


def _is_vector(call: Call) -> bool:
    a, b = call.examples[:2]
    return bool(b.ndim == 1 or str(b.shape) == str(a.shape[:-1]))


@RULES.add("_linalg_solve_ex")
def solve(call: Call, a: Tensor, b: Tensor, **options: Any) -> Any:
    return _solve(call, a, unsqueeze(b, -1) if _is_vector(call) else b, **options)


@_batched("_linalg_det", "_linalg_slogdet")
def determinant(call: Call, a: Tensor) -> list[Tensor]:
    factors, pivots, _ = _factored(a)
    sign, diagonal = lu.determinant_factors(factors, pivots - 1)
    if call.name == "_linalg_det":
        return [reduce(diagonal, "mul", [1]) * sign, factors, pivots]
    sign *= reduce(compute("sign", diagonal), "mul", [1])
    return [sign, abs(diagonal).apply("log").sum(1), factors, pivots]


@_batched("linalg_solve_triangular", ranks=(2, 2))
def solve_triangular(
    call: Call, a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    if left:
        return [triangular.solve(a, b, is_lower=not upper, is_unit=unitriangular)]
    x = triangular.solve(m.transposed(a), m.transposed(b), is_lower=upper, is_unit=unitriangular)
    return [m.transposed(x)]


@_batched("triangular_solve", ranks=(2, 2))
def older_solve_triangular(
    call: Call, b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> list[Tensor]:
    matrix = m.transposed(a) if transpose else a
    return [triangular.solve(matrix, b, is_lower=upper == transpose, is_unit=unitriangular), a]


@_batched("linalg_cholesky_ex", "cholesky")
def cholesky(call: Call, a: Tensor, upper: bool = False, check_errors: bool = False) -> list[Tensor]:
    factor = triangular.cholesky(a, is_lower=not upper)
    return [factor, m.first_true(~(m.diagonal(factor, a.shape[1]).real > 0))]


def _by_cholesky(b: Tensor, factor: Tensor, upper: bool = False) -> list[Tensor]:
    lower = m.adjoint(factor) if upper else factor
    middle = triangular.solve(lower, b, is_lower=True, is_unit=False)
    return [triangular.solve(m.adjoint(lower), middle, is_lower=False, is_unit=False)]


_batched("cholesky_solve", ranks=(2, 2))(lambda call, *given: _by_cholesky(*given))
_batched("cholesky_inverse")(lambda call, a, *upper: _by_cholesky(m.identity(a, *a.shape[1:]), a, *upper))
_batched("geqrf")(lambda call, a: qr.qr(a, _steps(a)))
_batched("linalg_householder_product", ranks=(2, 1))(lambda call, packed, taus: [qr.form_q(packed, taus)])


@_batched("linalg_qr")
def q_and_r(call: Call, a: Tensor, mode: str = "reduced") -> list[Tensor]:
    (_, rows, columns), (packed, taus) = a.shape, qr.qr(a, _steps(a))
    kept = rows if mode == "complete" else _steps(a)
    return [qr.form_q(m.grow(packed, rows, kept), taus), triangle(m.corner(packed, kept, columns), 0, False)]


@_batched("ormqr", ranks=(2, 1, 2))
def times_q(
    call: Call, packed: Tensor, taus: Tensor, c: Tensor, left: bool = True, transpose: bool = False
) -> Any:
    if left:
        return [qr.apply_q(packed, taus, c, is_adjoint=transpose)]
    return [m.adjoint(qr.apply_q(packed, taus, m.adjoint(c), is_adjoint=not transpose))]


@_batched("_linalg_eigh")
def eigh(call: Call, a: Tensor, triangle: str = "L", compute_v: bool = True) -> list[Tensor]:
    return list(spectra.eigh(a, is_lower=triangle.upper() == "L"))[::-1]


@_batched("linalg_eig", "_linalg_eigvals", "linalg_eigvals")
def eigenvalues(call: Call, a: Tensor) -> list[Tensor]:
    values, _, vectors, _ = eig(a)
    return [values, vectors]


def _svd(
    call: Call, a: Tensor, is_full: bool = False, wants_vectors: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """With open sizes, the longer side is taken to be the example's, and each call checks that."""
    rows, columns = (n if isinstance(n, int) else n.node.hint for n in call.examples[0].shape[-2:])
    sizes_of(a).require_at_most(*a.shape[1:][:: -1 if rows >= columns else 1])
    return spectra.svd(a, is_tall=rows >= columns, is_full=is_full, wants_vectors=wants_vectors)


@_batched("_linalg_svd")
def svd(
    call: Call, a: Tensor, full_matrices: bool = False, compute_uv: bool = True, driver: Any = None
) -> Any:
    values, u, vh = _svd(call, a, full_matrices, compute_uv)
    return [u, values, vh]


@_batched(ranks=(2, 0, 0))
def _pseudoinverse(call: Call, a: Tensor, atol: Tensor, rtol: Tensor, is_hermitian: bool) -> list[Tensor]:
    values, u, vh = _svd(call, m.hermitian(a, is_lower=True) if is_hermitian else a)
    least = unsqueeze(atol.apply("max", rtol * values.take(1, 0)), 1)
    return [m.multiply(m.adjoint(vh) * unsqueeze(where(values > least, 1 / values, 0), 1), m.adjoint(u))]


@RULES.add("linalg_pinv.atol_rtol_tensor")
def pseudoinverse(call: Call, a: Tensor, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Any:
    dtype = a.value.dtype
    atol = call.tensor(0 if atol is None else atol, dtype)
    usual = where(atol > 0, 0, size_as(atol, maximum(*a.shape[-2:])) * m.epsilon(a))
    return _pseudoinverse(call, a, atol, usual if rtol is None else rtol.to(dtype), hermitian)


@_batched("linalg_matrix_exp")
def exponential(call: Call, given: Tensor) -> list[Tensor]:
    """Taylor's series of a halved matrix, squared as often as it was halved. In double precision."""
    a = given.to(DType.C128 if given.is_complex else DType.F64)
    norm = abs(a).sum(1, keep=True).fold("max", 0, [2], keep=True)
    halvings = clamp((norm.apply("log") * 1.4427).apply("ceil"), 0, 1024)
    a, one = a * norm.like(0.5).apply("pow", halvings), m.identity(a, *a.shape[1:])
    (series,) = repeat(
        _TAYLOR_TERMS, [one], lambda k, x: [one + m.multiply(a, x) / (_TAYLOR_TERMS - k).to(DType.F64)]
    )
    return loop(
        [series, halvings],
        lambda _, left: (left > 0).fold("or", 0, [0, 1, 2]),
        lambda x, left: [where(left > 0, m.multiply(x, x), x), left - 1],
    )[:1]
