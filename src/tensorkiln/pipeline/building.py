"""The compiler, from a source to an artifact."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from tensorkiln.artifact.model import Artifact, Constants
from tensorkiln.base.families import CPUS, GPUS, family_of
from tensorkiln.base.files import FilesRead
from tensorkiln.base.hosting import Convention, Hosting
from tensorkiln.base.signature import Outline
from tensorkiln.frontend.modules import import_module
from tensorkiln.frontend.reading.source import Source
from tensorkiln.ir.module import graphs_of
from tensorkiln.ir.plan import kernels_of
from tensorkiln.ir.words import Words
from tensorkiln.pipeline.backends import KernelCode, Target
from tensorkiln.pipeline.caching import NoCaching
from tensorkiln.pipeline.dumping import dump_code
from tensorkiln.pipeline.jobs import Job
from tensorkiln.pipeline.lowering import FamilyPlans, LoweredModule, lower_module
from tensorkiln.pipeline.parallel import run_jobs
from tensorkiln.pipeline.request import Request
from tensorkiln.pipeline.selection import Selection
from tensorkiln.pipeline.user_code import UserParts
from tensorkiln.pipeline.variants import assemble_variants, compile_cpu_hosts
from tensorkiln.planning.cpu_plans import plan_for_cpus
from tensorkiln.planning.gpu_plans import plan_for_gpus

Progress = Callable[[str, int, int], None]


def build(
    request: Request,
    caching: NoCaching,
    executor: Executor | None,
    dump_dir: Path | None,
    progress: Progress | None,
) -> tuple[Artifact, FilesRead, Hosting | None]:
    selection = request.selection
    tell = progress or (lambda *_: None)
    with _collector_paused():
        tell("translating", 0, 1)
        module = import_module(request.entries, request.roles)
        families = sorted({family_of(target) for target in selection.targets}, key=lambda x: x.name)
        families = [
            replace(x, multiplies_halves=selection.adds_halves, uses_winograd=families == [CPUS])
            for x in families
        ]
        tell("optimising", 0, 1)
        lowered = lower_module(module, families, dump_dir, request.precision)
    stages = (
        x for own in lowered.families.values() for kernel in kernels_of(own.plans) for x in kernel.stages
    )
    words = {stage.words for stage in stages} - {None}
    selection = selection.extended(bool(words - {Words.HALVES}), Words.HALVES in words)
    lowered = lowered._replace(constants=_without_loans(lowered.constants, request.sources))
    listed = [
        (x.program.objects, y.source.folder) for x, y in zip(module.entries, request.entries, strict=True)
    ]
    user = UserParts(listed, request.linking, selection.targets, request.options)
    outline, hosting = module.outline, None
    if request.sources[0].is_hosted:
        convention = graphs_of(module.entries[0].program)[0].convention
        hosting = Hosting(convention or Convention(), list(lowered.families[families[0]].plans[0].sites))
    del module  # With it go the weights that were packed.
    artifact = build_lowered(
        outline, lowered, user, selection, caching, executor, dump_dir, progress, request.tuning_seconds
    )
    return artifact, user.files, hosting


def build_lowered(
    outline: Outline,
    lowered: LoweredModule,
    user: UserParts,
    selection: Selection,
    caching: NoCaching,
    executor: Executor | None = None,
    dump_dir: Path | None = None,
    progress: Progress | None = None,
    tuning_seconds: float | None = None,
) -> Artifact:
    by_name = {family.name: own for family, own in lowered.families.items()}
    # A substitute stands for a kernel by its name, so that kernel must stay one.
    if own := by_name.get(GPUS.name):
        adapted = (plan_for_gpus(plan, may_join_kernels=not user.has_substitutes) for plan in own.plans)
        by_name[GPUS.name] = own._replace(plans=tuple(adapted))
    if (own := by_name.get(CPUS.name)) and not user.has_substitutes:
        by_name[CPUS.name] = own._replace(plans=tuple(map(plan_for_cpus, own.plans)))
    plans = {target: by_name[family_of(target).name] for target in selection.targets}
    jobs = _list_jobs(plans, user)
    if tuning_seconds is not None:
        from tensorkiln.pipeline.tuning.search import tune

        jobs = tune(jobs, plans, tuning_seconds, caching, executor, progress)
    if dump_dir:
        for listed, target in {tuple(listed): target for target, listed in jobs.items()}.items():
            dump_code(dump_dir, plans[target].plans, listed, target)
    distinct, hosts = list(dict.fromkeys(chain.from_iterable(jobs.values()))), {}

    def compile_hosts() -> None:
        hosts.update(compile_cpu_hosts(plans, caching.remember))

    found = _run(distinct, caching, executor, progress, compile_hosts)
    codes = {
        target: {job.kernel.fingerprint: user.finish(job, target, found[job]) for job in listed}
        for target, listed in jobs.items()
    }
    variants = assemble_variants(plans, selection, hosts, codes, user.objects, caching.remember)
    return Artifact(outline, lowered.text, lowered.constants, variants, user.options.ftz, lowered.initial)


def _without_loans(constants: Constants, sources: Sequence[Source]) -> Constants:
    """A model lends us its weights, and may go on training. Those that were packed are ours already."""
    lent = [
        np.frombuffer(x, np.uint8) for each in sources for x in each.constants if isinstance(x, memoryview)
    ]
    pieces = (
        (at, memoryview(bytes(piece)) if any(np.may_share_memory(piece, x) for x in lent) else piece)
        for at, piece in constants.pieces
    )
    return Constants(constants.size, tuple(pieces)) if lent else constants


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Graphs are many small objects that stay alive, and each collection would also walk all of JAX's."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def _list_jobs(plans: Mapping[Target, FamilyPlans], user: UserParts) -> dict[Target, list[Job]]:
    """Each target's, one for each kernel. Targets that share code share the job."""
    kernels = {own: kernels_of(own.plans) for own in dict.fromkeys(plans.values())}
    distinct: dict[object, Job] = {}
    jobs: dict[Target, list[Job]] = {}
    for target, plan in plans.items():
        own = (user.job(kernel, target) for kernel in kernels[plan])
        jobs[target] = [distinct.setdefault((job.kernel, job.target, job.user), job) for job in own]
    user.check_all_are_used(list({x.name: x for own in kernels.values() for x in own}.values()))
    return jobs


def _run(
    jobs: Sequence[Job],
    caching: NoCaching,
    executor: Executor | None,
    progress: Progress | None,
    meanwhile: Callable[[], None],
) -> dict[Job, KernelCode]:
    found = caching.find_kernels(jobs)
    with closing(run_jobs([job for job in jobs if job not in found], executor, meanwhile)) as results:
        for job, code in results:
            caching.keep_kernel(job, code)  # At once, so that an interrupted compile loses nothing.
            found[job] = code
            if progress:
                progress("compiling kernels", len(found), len(jobs))
    return found
