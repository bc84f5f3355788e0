"""The GPUs' instructions for matrix products, and the asynchronous copies that feed NVIDIA's."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.base.targets import GpuTarget
from tensorkiln.codegen.writer import Function, Operand
from tensorkiln.ir.loops import (
    AwaitCopies,
    AwaitProducts,
    GroupProduct,
    LoadFragments,
    WarpProduct,
    WaveProduct,
)

# For each type of operands: the terms of one instruction, and its name and its sums' in PTX.
_TYPES = {
    DType.F16: (16, "f16", "f32"),
    DType.BF16: (16, "bf16", "f32"),
    DType.I8: (32, "s8", "s32"),
    DType.F32: (8, "tf32", "f32"),
}
# For each of AMD's matrix units, and for f16, bf16 and int8: the intrinsic, and the type of its factors.
_MFMA_HALVES = ("mfma.f32.16x16x16f16", "<4 x half>"), ("mfma.f32.16x16x16bf16.1k", "<4 x i16>")
_WAVE_PRODUCTS = {
    "cdna2": (*_MFMA_HALVES, ("mfma.i32.16x16x16i8", "i32")),
    "cdna3": (*_MFMA_HALVES, ("mfma.i32.16x16x32.i8", "i64")),
    "cdna4": (
        ("mfma.f32.16x16x32.f16", "<8 x half>"),
        ("mfma.f32.16x16x32.bf16", "<8 x bfloat>"),
        ("mfma.i32.16x16x64.i8", "<4 x i32>"),
    ),
    "rdna3": (
        ("wmma.f32.16x16x16.f16", "<16 x half>"),
        ("wmma.f32.16x16x16.bf16", "<16 x i16>"),
        ("wmma.i32.16x16x16.iu8", "<4 x i32>"),
    ),
    "rdna4": (
        ("wmma.f32.16x16x16.f16", "<8 x half>"),
        ("wmma.f32.16x16x16.bf16", "<8 x i16>"),
        ("wmma.i32.16x16x16.iu8", "<2 x i32>"),
    ),
}


def copy_async(f: Function, to: str, source: str, is_inside: Operand) -> None:
    nbytes = f.let(f"select {is_inside}, i32 16, i32 0")
    f.intrinsic("nvvm.cp.async.cg.shared.global.16.s", "void", to, source, f"i32 {nbytes}")


def commit_copies(f: Function) -> None:
    f.intrinsic("nvvm.cp.async.commit.group", "void")


def await_copies(f: Function, op: AwaitCopies, has_warp_groups: bool) -> None:
    f.intrinsic("nvvm.cp.async.wait.group", "void", f"i32 {op.pending}")
    if has_warp_groups:  # Their products read shared memory by another path than the one that wrote it.
        _assembly(f, "fence.proxy.async.shared::cta;")


def load_fragments(f: Function, op: LoadFragments, pointer: str) -> list[str]:
    name = f"nvvm.ldmatrix.sync.aligned.m8n8.x4{'.trans' * op.is_transposed}.b16.p3"
    return _fields(f, "{i32, i32, i32, i32}", f.intrinsic(name, "{i32, i32, i32, i32}", pointer), 4)


def warp_product(f: Function, op: WarpProduct, operands: Sequence[Operand]) -> list[str]:
    terms, factor, total = _TYPES[op.dtype]
    text = (
        f"mma.sync.aligned.m16n8k{terms}.row.col.{total}.{factor}.{factor}.{total} "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$0, $1, $2, $3};"
    )
    words = [_as_tf32(f, x) if op.dtype is DType.F32 else x for x in operands[:6]]
    return _assembly(f, text, words, operands[6:], touches_memory=False)


def _as_tf32(f: Function, word: Operand) -> Operand:
    """The product would only drop the low bits, which shrinks every sum."""
    number = f.value(f"bitcast {word} to float", DType.F32)
    return Operand(f.intrinsic("nvvm.f2tf32.rna", "i32", number), DType.U32)


def wave_product(f: Function, op: WaveProduct, operands: Sequence[Operand], target: GpuTarget) -> list[str]:
    assert target.matrix_unit
    name, type = _WAVE_PRODUCTS[target.matrix_unit][(DType.F16, DType.BF16, DType.I8).index(op.dtype)]
    count = 16 * 16 // target.warp_size
    words, sums = (len(operands) - count) // 2, _vector(f, operands[-count:])
    left, right = (
        f"{type} {f.let(f'bitcast {_vector(f, operands[n : n + words])} to {type}')}" for n in (0, words)
    )
    if name.startswith("mfma"):
        arguments = [left, right, sums, *["i32 0"] * 3]  # No lanes are broadcast.
    elif op.dtype.is_float:
        arguments = [left, right, sums]
    else:
        arguments = ["i1 true", left, "i1 true", right, sums, "i1 false"]  # Signed, and not clamped.
    result = f.intrinsic(f"amdgcn.{name}", sums.type, *arguments)
    return [f.let(f"extractelement {sums.type} {result}, i32 {n}") for n in range(count)]


def _vector(f: Function, scalars: Sequence[Operand]) -> Operand:
    if len(scalars) == 1:
        return scalars[0]
    vector = Operand("poison", scalars[0].dtype, len(scalars))
    for lane, x in enumerate(scalars):
        vector = vector._replace(name=f.let(f"insertelement {vector}, {x}, i32 {lane}"))
    return vector


def group_product(f: Function, op: GroupProduct, operands: Sequence[Operand]) -> list[str]:
    (terms, factor, total), sums = _TYPES[op.dtype], operands[2 * op.steps :]
    listed, count = ", ".join(f"${n}" for n in range(len(sums))), len(sums)
    turns = f", 1, 1, {int(op.is_transposed[0])}, {int(op.is_transposed[1])}" * op.dtype.is_float
    products = (
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{terms}.{total}.{factor}.{factor} "
        f"{{{listed}}}, ${count + 2 * step}, ${count + 2 * step + 1}, 1{turns};"
        for step in range(op.steps)
    )
    text = "\\0A\\09".join(["wgmma.fence.sync.aligned;", *products, "wgmma.commit_group.sync.aligned;"])
    return _assembly(f, text, operands[: 2 * op.steps], sums)


def await_products(f: Function, op: AwaitProducts, sums: Sequence[Operand]) -> list[str]:
    return _assembly(f, f"wgmma.wait_group.sync.aligned {op.pending};", (), sums)


def _assembly(
    f: Function,
    text: str,
    inputs: Sequence[Operand] = (),
    changed: Sequence[Operand] = (),
    *,
    touches_memory: bool = True,
) -> list[str]:
    """In the text, the registers that it changes are numbered before its other inputs."""

    def letter(x: Operand) -> str:
        return "f" if x.dtype is DType.F32 else "l" if x.dtype.bits == 64 else "r"

    constraints = [*(f"={letter(x)}" for x in changed), *map(letter, inputs), *map(str, range(len(changed)))]
    listed = ",".join([*constraints, *["~{memory}"] * touches_memory])
    type = f"{{{', '.join(x.type for x in changed)}}}" if changed else "void"
    arguments = ", ".join(map(str, (*inputs, *changed)))
    call = f'call {type} asm sideeffect "{text}", "{listed}"({arguments}) convergent nounwind'
    if not changed:
        f.do(call)
        return []
    return _fields(f, type, f.let(call), len(changed))


def _fields(f: Function, type: str, name: str, count: int) -> list[str]:
    return [f.let(f"extractvalue {type} {name}, {number}") for number in range(count)]
