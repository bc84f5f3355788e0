"""Lists a plan's kernels with their work, for the file."""

from tensorkiln.artifact.work import Formula, KernelWork
from tensorkiln.ir.index import Atom, Binary, Index, Symbol
from tensorkiln.ir.kernel import Kernel
from tensorkiln.ir.plan import Plan
from tensorkiln.ir.resident import ResidentLoop
from tensorkiln.ir.work import count_work


def list_work(plan: Plan) -> tuple[KernelWork, ...]:
    """In the order of `plan.launch_numbers`, and then of `plan.sites`."""
    kernels = {kernel.fingerprint: kernel for kernel in plan.kernels()}

    def work(kernel: Kernel, sizes: tuple[Index, ...]) -> KernelWork:
        # Broadcasting's symbols are no formulas of the arguments' sizes, and a loop's work depends on data.
        if plan.broadcasting or isinstance(kernel, ResidentLoop):
            return KernelWork(kernel.name, None, None)
        return KernelWork(kernel.name, *map(_formula, count_work(kernel, sizes)))

    launches = (work(kernels[fingerprint], sizes) for fingerprint, sizes in plan.launch_numbers)
    return (*launches, *(KernelWork(site.target, None, None) for site in plan.sites))


def _formula(index: Index) -> Formula:
    if isinstance(index, int):
        return index
    return ("add", index.constant, *(("mul", scale, *map(_factor, atoms)) for atoms, scale in index.terms))


def _factor(atom: Atom) -> Formula:
    if isinstance(atom, Binary):
        return (atom.op, _formula(atom.left), _formula(atom.right))
    assert isinstance(atom, Symbol)
    return ("size", atom.number)
