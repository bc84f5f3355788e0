"""`cholesky`, `triangular_solve`, and the library calls that `jnp.linalg` becomes on each platform."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.frontend.ops.linalg import lu, qr, spectra, triangular, tridiagonal
from tensorkiln.frontend.ops.linalg import matrices as m
from tensorkiln.frontend.ops.linalg.eig import eig
from tensorkiln.frontend.ops.linalg.hessenberg import hessenberg
from tensorkiln.frontend.ops.linalg.schur import schur
from tensorkiln.frontend.ops.tensor import Tensor, full, where
from tensorkiln.frontend.reading.program import Instruction
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.translator import Rule, Rules, Translator
from tensorkiln.ir.index import Index, minimum, product

RULES = Rules()


def _lapack(real: str, complex: str = "") -> list[str]:
    return [f"@lapack_{letter}{complex if complex and letter in 'cz' else real}_ffi" for letter in "sdcz"]


def _gpu(name: str) -> list[str]:
    return [f"@cu{name}", f"@hip{name}"]


def _batched(*names: str, core_rank: int = 2) -> Callable[[Rule], Rule]:
    """The rule sees one batch axis and no narrow floats. Its first operand has `core_rank` more axes."""

    def register(rule: Rule) -> Rule:
        def wrapped(translator: Translator, op: Instruction, *operands: Tensor) -> list[Tensor]:
            batch = operands[0].shape[: operands[0].rank - core_rank]
            for x in operands[1:]:
                for size, other in zip(batch, x.shape, strict=False):
                    translator.sizes.require_equal(size, other)
            flat = [x.widened().reshape((product(batch), *x.shape[len(batch) :])) for x in operands]
            results: Any = rule(translator, op, *flat)
            pairs = zip(results, op.types, strict=True)
            return [x.reshape((*batch, *x.shape[1:])).to(type.dtype) for x, type in pairs]

        RULES.add(*names)(wrapped)
        return rule

    return register


def _option(op: Instruction, name: str, default: Any = None) -> Any:
    """LAPACK's options are letters, written as their ASCII codes."""
    options = op.attribute("mhlo.backend_config") or op.attribute("backend_config")
    if name not in options:
        return default
    value = options[name].value
    return value if isinstance(value, bool) else chr(value)


def _is_lower(op: Instruction) -> bool:
    return bool(_option(op, "lower", _option(op, "uplo") == "L"))


def _steps(translator: Translator, a: Tensor) -> Index:
    return translator.sizes.simplify(minimum(*a.shape[1:]))


def _solve(
    translator: Translator, a: Tensor, b: Tensor, is_left: bool, is_lower: bool, is_unit: bool, form: str
) -> list[Tensor]:
    """`form` says what stands for `a`: N itself, T its transpose, C its adjoint."""
    translator.sizes.require_equal(a.shape[1], a.shape[2])
    translator.sizes.require_equal(a.shape[1], b.shape[1 if is_left else 2])
    a = a.conjugate() if form == "C" else a
    if (form != "N") == is_left:  # `x a = b` is `a^T x^T = b^T`.
        a, is_lower = m.transposed(a), not is_lower
    x = triangular.solve(a, b if is_left else m.transposed(b), is_lower=is_lower, is_unit=is_unit)
    return [x if is_left else m.transposed(x)]


@_batched("triangular_solve")
def triangular_solve(translator: Translator, op: Instruction, a: Tensor, b: Tensor) -> list[Tensor]:
    form = {"TRANSPOSE": "T", "ADJOINT": "C"}.get(op.choice("transpose_a"), "N")
    return _solve(translator, a, b, op.value("left_side"), op.value("lower"), op.value("unit_diagonal"), form)


@_batched(*_lapack("trsm"))
def trsm(translator: Translator, op: Instruction, a: Tensor, b: Tensor) -> list[Tensor]:
    is_left, is_unit = _option(op, "side") == "L", _option(op, "diag") == "U"
    return _solve(translator, a, b, is_left, _is_lower(op), is_unit, _option(op, "trans_x"))


@_batched("cholesky")
def cholesky(translator: Translator, op: Instruction, a: Tensor) -> list[Tensor]:
    return [triangular.cholesky(a, is_lower=op.value("lower", False))]


@_batched(*_lapack("potrf"), *_gpu("solver_potrf_ffi"))
def potrf(translator: Translator, op: Instruction, a: Tensor) -> list[Tensor]:
    factor, rows, columns = (
        triangular.cholesky(a, is_lower=_is_lower(op)),
        m.positions(a, 1),
        m.positions(a, 2),
    )
    info = m.first_true(~(m.diagonal(factor, a.shape[1]).real > 0))
    return [where(rows >= columns if _is_lower(op) else rows <= columns, factor, a), info]


@_batched(*_lapack("getrf"), *_gpu("solver_getrf_ffi"))
def getrf(translator: Translator, op: Instruction, a: Tensor) -> list[Tensor]:
    factors, pivots = lu.lu(a, _steps(translator, a))
    return [factors, pivots + 1, m.first_true(m.diagonal(factors, pivots.shape[1]).equal(0))]


@_batched("@LuDecomposition")
def lu_decomposition(translator: Translator, op: Instruction, a: Tensor) -> list[Tensor]:
    factors, pivots = lu.lu(a, _steps(translator, a))
    return [factors, pivots, lu.permutation(pivots, a.shape[1])]


@RULES.add(*_gpu("_lu_pivots_to_permutation"))
def pivots_to_permutation(translator: Translator, op: Instruction, pivots: Tensor) -> Tensor:
    *batch, steps = pivots.shape
    rows = op.shape[-1] or 0
    return lu.permutation(pivots.reshape([product(batch), steps]), rows).reshape([*batch, rows])


@_batched(*_lapack("geqrf"), *_gpu("solver_geqrf_ffi"), "@Qr")
def geqrf(translator: Translator, op: Instruction, a: Tensor) -> list[Tensor]:
    return list(qr.qr(a, _steps(translator, a)))


@_batched(*_lapack("geqp3"), *_gpu("hybrid_geqp3"))
def geqp3(translator: Translator, op: Instruction, a: Tensor, pinned: Tensor) -> list[Tensor]:
    packed, order, taus = qr.pivoted_qr(a, _steps(translator, a), pinned.unequal(0))
    return [packed, order + 1, taus]


@_batched(*_lapack("orgqr", "ungqr"), *_gpu("solver_orgqr_ffi"), "@ProductOfElementaryHouseholderReflectors")
def orgqr(translator: Translator, op: Instruction, packed: Tensor, taus: Tensor) -> list[Tensor]:
    return [qr.form_q(packed, taus)]


@_batched(*_lapack("ormqr", "unmqr"), *_gpu("solver_ormqr_ffi"))
def ormqr(translator: Translator, op: Instruction, packed: Tensor, taus: Tensor, c: Tensor) -> list[Tensor]:
    if _option(op, "left"):
        return [qr.apply_q(packed, taus, c, is_adjoint=_option(op, "transpose"))]
    return [m.adjoint(qr.apply_q(packed, taus, m.adjoint(c), is_adjoint=not _option(op, "transpose")))]


def _eigh(a: Tensor, is_lower: bool) -> tuple[Tensor, Tensor, Tensor]:
    vectors, values = spectra.eigh(a, is_lower=is_lower)
    return vectors, values, ~(abs(values) < math.inf).fold("and", 1, [1])


@_batched(*_lapack("syevd", "heevd"), *_gpu("solver_syevd_ffi"))
def syevd(translator: Translator, op: Instruction, a: Tensor) -> list[Tensor]:
    return list(_eigh(a, _is_lower(op)))


@_batched("@Eigh")
def eigh(translator: Translator, op: Instruction, a: Tensor) -> list[Tensor]:
    return list(_eigh(a, op.value("backend_config").startswith("1"))[:2])


def _is_known_at_most(translator: Translator, small: Index, large: Index) -> bool:
    """Also by a check that leaves a margin, such as `m >= n + 1`."""
    sizes = translator.sizes
    return any(sizes.is_at_most(small + margin, large) for margin in (0, *sizes.checks))


def _svd(translator: Translator, a: Tensor, is_full: bool, wants_vectors: bool) -> list[Tensor]:
    _, rows, columns = a.shape
    is_tall = _is_known_at_most(translator, columns, rows)
    if not is_tall and not _is_known_at_most(translator, rows, columns):
        raise UnsupportedError(
            "it must be known which side of the matrix is the longer; add a constraint such as 'm >= n'"
        )
    return [a, *spectra.svd(a, is_tall=is_tall, is_full=is_full, wants_vectors=wants_vectors), m.is_broken(a)]


@_batched(*_lapack("gesdd"), *_lapack("gesvd"))
def gesdd(translator: Translator, op: Instruction, a: Tensor) -> list[Tensor]:
    mode = _option(op, "mode")
    has_square_factors = all(type.shape[-1] == type.shape[-2] for type in op.types[2:4])
    return _svd(translator, a, mode == "A" or (mode == "N" and has_square_factors), mode != "N")


@_batched(*_gpu("solver_gesvdj_ffi"), *_gpu("solver_gesvdp_ffi"))
def gesvdj(translator: Translator, op: Instruction, a: Tensor) -> list[Tensor]:
    a, values, u, vh, info = _svd(translator, a, _option(op, "full_matrices"), _option(op, "compute_uv"))
    return [a, values, u, m.adjoint(vh), info]


@_batched(*_gpu("solver_gesvd_ffi"), *_gpu("solver_gesdd_ffi"))
def gesvd(translator: Translator, op: Instruction, a: Tensor) -> list[Tensor]:
    a, values, u, vh, info = _svd(translator, a, _option(op, "full_matrices"), _option(op, "compute_uv"))
    return [a, values, vh, u, info] if _option(op, "transposed") else [a, values, u, vh, info]


@_batched(*_lapack("gtsv"), core_rank=1)
def gtsv(translator: Translator, op: Instruction, *operands: Tensor) -> list[Tensor]:
    x, pivots = tridiagonal.solve(*operands)
    return [*operands[:3], x, m.first_true(pivots.equal(0))]


@_batched(*_gpu("sparse_gtsv2_ffi"), core_rank=1)
def gtsv2(translator: Translator, op: Instruction, *operands: Tensor) -> list[Tensor]:
    return [tridiagonal.solve(*operands)[0]]


@_batched("@tridiagonal_solve_perturbed_ffi", *_gpu("_tridiagonal_solve_perturbed"), core_rank=1)
def perturbed_gtsv(translator: Translator, op: Instruction, *operands: Tensor) -> list[Tensor]:
    return [tridiagonal.solve(*operands, perturbs=True)[0]]


@_batched(*_lapack("gehrd"))
def gehrd(translator: Translator, op: Instruction, a: Tensor) -> list[Tensor]:
    return [*hessenberg(a), full(a.builder, a.shape[:1], 0, DType.I32)]


@_batched(*_lapack("sytrd", "hetrd"), *_gpu("solver_sytrd_ffi"))
def sytrd(translator: Translator, op: Instruction, a: Tensor) -> list[Tensor]:
    """The Hessenberg form of a Hermitian matrix is tridiagonal. The upper variant is the lower reversed."""
    flips, size = () if _is_lower(op) else (1, 2), a.shape[1]
    lower = a.reverse(*flips)
    packed, taus = hessenberg(m.hermitian(lower, is_lower=True))
    bands = (m.diagonal(packed, size).real, m.diagonal(packed.slice(1, 1, size), size - 1).real, taus)
    packed = where(m.positions(a, 1) >= m.positions(a, 2), packed, lower).reverse(*flips)
    return [packed, *(band.reverse(*flips[:1]) for band in bands), full(a.builder, a.shape[:1], 0, DType.I32)]


@_batched(*_lapack("geev"))
def geev(translator: Translator, op: Instruction, a: Tensor) -> list[Tensor]:
    values, *rest = eig(a)
    return [values, *rest] if a.is_complex else [values.real, values.imag, *rest]


@_batched(*_lapack("gees"))
def gees(translator: Translator, op: Instruction, a: Tensor) -> list[Tensor]:
    if _option(op, "sort") != "N":
        raise UnsupportedError("sorting the Schur form is not supported")
    t, z, values, has_failed = schur(a)
    return [t, z, *([values] if a.is_complex else [values.real, values.imag]), has_failed.like(0), has_failed]
