"""Schedules are data: each decision can be read, and every candidate that lost is right too."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tensorkiln as tk
from tensorkiln.base.families import family_of
from tensorkiln.base.objects import Linking
from tensorkiln.base.options import Options
from tensorkiln.ir.module import module_of
from tensorkiln.pipeline.building import build_lowered
from tensorkiln.pipeline.caching import NoCaching
from tensorkiln.pipeline.lowering import lower_module
from tensorkiln.pipeline.selection import select_targets
from tensorkiln.pipeline.user_code import UserParts
from tensorkiln.runtime.cpu import host_target
from tensorkiln.schedule.choosing import alternatives
from tests.support.jax_programs import compiled, graph_of, lower
from tests.support.pace import slow_after
from tests.support.simulation import whole


def convolve(x, filters):
    return lax.conv_general_dilated(x, filters, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def centred(x):
    return (x - x.max(1, keepdims=True)) * x.sum(1, keepdims=True)


PROGRAMS = {
    "transposed_add": (lambda x, y: x.T + y, whole(37, 41), whole(41, 37)),
    "product": (lambda x, y: jax.nn.relu(x @ y), whole(19, 45), whole(45, 37)),
    "transposed_product": (lambda x, y: x.T @ y.T, whole(70, 16), whole(90, 70)),
    "causal_product": (lambda x, y: jnp.tril(x @ y), whole(40, 24), whole(24, 40)),
    "convolution": (convolve, whole(2, 7, 9, 5), whole(3, 3, 5, 19)),
    "row_sums": (lambda x: x.sum(1), whole(21, 333)),
    "column_argmax": (lambda x: x.argmax(0), whole(150, 70)),
    "rows": (centred, whole(300, 130)),
    "scan": (lambda x: x.cumsum(1), whole(19, 77)),
    "sort": (jnp.sort, whole(3, 77)),
    "scatter": (
        lambda x, i, u: x.at[i].add(u),
        *(whole(*x, dtype=np.int32) for x in ((9, 20), (50,), (50, 20))),
    ),
}


class Pinning(UserParts):
    pins = {}  # noqa: RUF012

    def job(self, kernel, target):
        return replace(super().job(kernel, target), pins=self.pins.get(kernel.fingerprint, ()))


def other_schedules(source, target):
    """An executable for each schedule that differs from the chosen one in one decision."""
    selection, module = select_targets(target, host_target()), module_of(graph_of(source))
    family = family_of(selection.targets[0])
    lowered, user = lower_module(module, [family]), Pinning([], Linking(), selection.targets, Options())
    for kernel in lowered.families[family].plans[0].kernels():
        for pins in alternatives(user.job(kernel, selection.targets[0]).lower().decisions, most=3):
            user.pins = {kernel.fingerprint: pins}
            yield tk.Executable(build_lowered(module.outline, lowered, user, selection, NoCaching(False)))


@pytest.mark.parametrize("target", ["host", "gpu-sim"])
@pytest.mark.parametrize("name", slow_after(1, list(PROGRAMS)))
def test_the_candidates_that_lost_give_the_same_values(name, target):
    function, *arguments = PROGRAMS[name]
    source, wanted, files = lower(function, *arguments), function(*map(jnp.asarray, arguments)), set()
    for exe in (compiled(source, targets=target), *other_schedules(source, target)):
        np.testing.assert_array_equal(exe(*arguments)[0], wanted)
        files.add(exe.to_bytes())
    assert len(files) > 1 or (name, target) == ("sort", "gpu-sim")


def test_a_dump_shows_each_choice_and_those_that_lost(tmp_path):
    function, *arguments = PROGRAMS["product"]
    compiled(lower(function, *arguments), targets="x86-64-v3,gpu-sim", dump_dir=tmp_path)
    on_cpu, on_gpu = (next(tmp_path.glob(f"{x}/*.choices")).read_text() for x in ("x86-64-v3", "gpu-sim"))
    assert on_cpu.startswith("product into out0\n  chosen    by rule  in tiles\n  lost ")
    costs = [float(line.split()[1]) for line in on_cpu.partition("its register tile\n")[2].splitlines()[:7]]
    assert costs == sorted(costs)
    assert "in registers" in on_gpu


@pytest.mark.parametrize("target", ["x86-64-v4", "gpu-sim"])
def test_no_two_candidates_of_a_decision_print_alike(target):
    selection = select_targets(target, host_target())
    family, user = family_of(selection.targets[0]), UserParts([], Linking(), selection.targets, Options())
    for function, *arguments in PROGRAMS.values():
        lowered = lower_module(module_of(graph_of(lower(function, *arguments))), [family])
        for kernel in lowered.families[family].plans[0].kernels():
            for decision in user.job(kernel, selection.targets[0]).lower().decisions:
                assert len(set(map(str, decision.costs))) == len(decision.costs), decision
