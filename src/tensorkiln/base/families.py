"""What layout, fusion and packing know of the targets. Targets of one family share a plan."""

from dataclasses import dataclass, field

from tensorkiln.base.targets import CpuTarget, Target


@dataclass(frozen=True)
class TargetFamily:
    name: str
    # A product's right operand is best in panels of this width; 0 if it is best as it lies.
    panel_bytes: int = 0
    # So few rows read an operand where it lies nearly as fast as from panels.
    unpacked_rows: int = 0
    # Whether a large product can be cut into blocks of rows, each of which goes through further stages.
    products_share_rows: bool = False
    # Whether an elementwise program stores only its results, whatever that recomputes.
    in_one_pass: bool = False
    # Whether a product leaves out the tiles that a mask on its result discards.
    skips_masked_sums: bool = False
    # Whether narrow products are taken as `WordDot`s.
    multiplies_words: bool = False
    # Whether that goes for bf16 too, which is so only if one of the targets has an instruction for it.
    multiplies_halves: bool = field(default=False, compare=False)
    # Whether 3 x 3 convolutions may take filters of their own. Not beside another family, which would not.
    uses_winograd: bool = field(default=False, compare=False)


CPUS = TargetFamily(
    "cpu",
    panel_bytes=64,
    unpacked_rows=56,
    products_share_rows=True,
    skips_masked_sums=True,
    multiplies_words=True,
)
GPUS = TargetFamily("gpu")


def family_of(target: Target) -> TargetFamily:
    return CPUS if isinstance(target, CpuTarget) else GPUS
