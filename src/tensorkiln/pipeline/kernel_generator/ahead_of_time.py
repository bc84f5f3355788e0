"""Compiles a program that can run with nothing but TensorFlow's callbacks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from tensorkiln.artifact.model import Artifact
from tensorkiln.base.errors import CompileError
from tensorkiln.base.objects import Linking
from tensorkiln.base.options import Options
from tensorkiln.base.targets import GpuTarget, Target
from tensorkiln.codegen.launches import emit_gpu_procedure
from tensorkiln.frontend.importer import import_graph
from tensorkiln.frontend.reading.source import read_source
from tensorkiln.ir.module import module_of
from tensorkiln.ir.plan import Copy, Plan, Space, Switch, While, walk_steps
from tensorkiln.pipeline.building import build_lowered
from tensorkiln.pipeline.caching import open_caching
from tensorkiln.pipeline.compiling import compile
from tensorkiln.pipeline.kernel_generator.flags import BARE_GPUS, Flags, Input
from tensorkiln.pipeline.listing import listed
from tensorkiln.pipeline.lowering import lower_module
from tensorkiln.pipeline.selection import Selection, select_targets
from tensorkiln.pipeline.user_code import UserParts
from tensorkiln.runtime.cpu import host_target
from tensorkiln.runtime.files import read_artifact
from tensorkiln.schedule.gpu.kernels import schedule_kernel

# A copy that stays a kernel: it adds the length of its second argument, which is given as 0.
_COPIER = b"""
func.func @copy(%from: tensor<?xi8>, %nothing: tensor<?xi8>) -> tensor<?xi8> {
  %length = stablehlo.get_dimension_size %nothing, dim = 0 : (tensor<?xi8>) -> tensor<i32>
  %zero = stablehlo.convert %length : (tensor<i32>) -> tensor<i8>
  %to = "tf.AddV2"(%from, %zero) : (tensor<?xi8>, tensor<i8>) -> tensor<?xi8>
  return %to : tensor<?xi8>
}"""


def compile_kernel(
    source: Input, targets: Sequence[Target], flags: Flags, cache: bool | str = True, host: str | None = None
) -> tuple[Artifact, Artifact | None]:
    """The program, and if it copies a GPU's memory, the program that does so for it.

    A GPU's kernels are launched from a CPU of the same kind as the target `host`, or else as this one.
    """
    names = [target.name for target in targets]
    if not isinstance(targets[0], GpuTarget):
        return read_artifact(compile(source, names, cache=cache, **asdict(flags)).to_bytes()), None
    selection = select_targets(names, host or host_target())
    program, plan = _compile_for_gpus(source, selection, flags, cache)
    copies = any(isinstance(step, Copy) for step in walk_steps(plan.steps))
    return program, _compile_for_gpus(_COPIER, selection, Flags(), cache)[0] if copies else None


def _compile_for_gpus(
    source: Input, selection: Selection, flags: Flags, cache: bool | str
) -> tuple[Artifact, Plan]:
    options, shapes = flags.checked()
    read = read_source(source)
    program = import_graph(read, None, shapes)
    lowered = lower_module(module := module_of(program), [BARE_GPUS])
    (plan,) = lowered.families[BARE_GPUS].plans
    user = UserParts([(program.objects, read.folder)], Linking(), selection.targets, options)
    gpus = {target.warp_size: target for target in selection.targets if isinstance(target, GpuTarget)}
    for need in (need for gpu in gpus.values() for need in _unmet_needs(plan, gpu, options)):
        raise CompileError(
            f"on a GPU this program needs {need}, for which TensorFlow's interface has no function; "
            "use --cpu_codegen, or `tensorkiln export`"
        )
    with (
        open_caching(cache, None, selection.compiled, options, None, False) as caching,
        listed(None, selection, flags.print_ptx, flags.print_llvmir) as folder,
    ):
        artifact = build_lowered(module.outline, lowered, user, selection, caching, dump_dir=folder)
        caching.keep_program(artifact, user.files.digests, None)
    return artifact, plan


def _unmet_needs(plan: Plan, target: GpuTarget, options: Options) -> Iterator[str]:
    if plan.constants:
        yield "a constant tensor to be uploaded (pass it as an argument)"
    for step in walk_steps(plan.steps):
        if isinstance(step, While) or (isinstance(step, Switch) and step.selector.space is not Space.SIZE):
            yield "a loop's or a branch's condition to be read back"
    for kernel in plan.kernels():
        code = emit_gpu_procedure(schedule_kernel(kernel, target, options), "kernel", target, options)
        if any(shape.shared_bytes or shape.cluster > 1 for shape in code.launches.values()):
            yield "a launch with shared memory"
