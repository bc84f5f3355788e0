"""Tuning really compiles and runs its candidates here, but their times and the clock are made up."""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

import tensorkiln as tk
from tensorkiln.base import memory
from tensorkiln.base.targets import RANKED_TARGETS
from tensorkiln.cache.disk import open_disk
from tensorkiln.cache.entry import encode_pieces
from tensorkiln.cli import cache as cache_command
from tensorkiln.cli import compile as compile_command
from tensorkiln.cli import doctor as doctor_command
from tensorkiln.pipeline import keys
from tensorkiln.pipeline.hosted import compile_hosted
from tensorkiln.pipeline.tuning import search
from tensorkiln.pipeline.tuning.races import race
from tensorkiln.pipeline.tuning.trials import Trial
from tensorkiln.runtime import cpu
from tests.support.caching import forget, program
from tests.support.jax_programs import lower
from tests.support.simulation import whole

X, Y = whole(21, 333), whole(50, 70)
SUMS = lower(lambda x: x.sum(1), X)
FAVOURITE = "no vectors"


class Machine:
    """A turn takes a second. A launch takes a time in proportion to its input, or half with the favourite."""

    def __init__(self):
        self.timed = []

    def turn(self, trial, entrant):
        trial._call(entrant, 1)
        self.timed.append(job := entrant.job)
        size = max(x.size for x in job.kernel.inputs)
        return size * (0.5e-6 if FAVOURITE in {x.choice for x in job.pins} else 1e-6)


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    machine = Machine()
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TENSORKILN_TUNE_SECONDS", "10000")
    monkeypatch.setattr(Trial, "turn", lambda trial, entrant: machine.turn(trial, entrant))
    monkeypatch.setattr(search, "monotonic", lambda: len(machine.timed))
    return machine


def choices(compiled):
    return [winner.choice for winner in compiled.report.winners]


def upgrade(monkeypatch):
    monkeypatch.setattr(keys, "compiler_digest", lambda: "a later release")
    forget()


def test_the_winner_is_compiled_in_and_only_when_tuning_is_asked_for(tmp_path):
    plain = tk.compile(SUMS, cache=False).to_bytes()
    tuned = tk.compile(SUMS, tune=True, dump_dir=tmp_path / "dump")
    (winner,) = tuned.report.winners
    assert (winner.choice, winner.before / winner.after) == (FAVOURITE, 2)
    assert FAVOURITE in next((tmp_path / "dump").glob("*/*.choices")).read_text().splitlines()[1]
    np.testing.assert_array_equal(tuned(X)[0], X.sum(1))
    assert tk.compile(SUMS, tune=True).to_bytes() == tuned.to_bytes() != plain
    assert tk.compile(SUMS).to_bytes() == plain


def test_a_program_that_is_tuned_to_the_end_is_cached_whole():
    first, phases = tk.compile(SUMS, tune=True), []
    again = tk.compile(SUMS, tune=True, progress=lambda phase, *_: phases.append(phase))
    assert (phases, again.report.winners) == (["reading"], first.report.winners)


def test_winners_travel_in_a_pack_to_a_later_release(machine, monkeypatch, tmp_path):
    tuned = tk.compile(SUMS, tune=True)
    pack, there = str(tmp_path / "pack.zip"), str(tmp_path / "there")
    for arguments in (["pack", pack], ["unpack", pack, "--cache-dir", there]):
        assert CliRunner().invoke(cache_command.command, arguments).exit_code == 0
    upgrade(monkeypatch)
    machine.timed.clear()
    later = tk.compile(SUMS, tune=True, cache=there)
    assert (later.report.compiled, machine.timed, later.to_bytes()) == (1, [], tuned.to_bytes())


@pytest.mark.parametrize("name", ["processor_model", "thread_count"])
def test_another_machine_has_winners_of_its_own(name, monkeypatch):
    tk.compile(SUMS, tune=True)
    assert choices(tk.compile(SUMS, tune_seconds=0)) == [FAVOURITE]
    monkeypatch.setattr(keys, name, lambda: "another")
    assert choices(tk.compile(SUMS, tune_seconds=0)) == []


@pytest.mark.parametrize(
    "change",
    [
        lambda wins: {"wins": [[*x[:2], "a choice of the past", *x[3:]] for x in wins]},
        lambda wins: {"wins": [["a subject of the past", *x[1:]] for x in wins]},
        lambda wins: {"wins": [None, wins[0][:3], [*wins[0][:5], 0.0]]},
        lambda _: {"seconds": "soon"},
    ],
)
def test_a_winner_that_this_release_cannot_use_is_ignored_and_sought_again(change, monkeypatch):
    tk.compile(SUMS, tune=True)
    disk = open_disk(None)
    (entry,) = (disk.read(file.name) for file in disk.entries() if file.kind == "tuning")
    changed = entry.metadata | change(entry.metadata["wins"])
    disk.write(entry.key.name, encode_pieces(entry.key, [], changed))
    upgrade(monkeypatch)
    later = tk.compile(SUMS, tune_seconds=0)
    assert (choices(later), later.to_bytes()) == ([], tk.compile(SUMS).to_bytes())
    assert choices(tk.compile(SUMS, tune=True)) == [FAVOURITE]


def test_the_budget_goes_to_the_heaviest_kernel_and_the_next_compile_goes_on(machine):
    def both(x, y):  # The smaller sum is in a loop, and so takes more time.
        return x.sum(1), jax.lax.fori_loop(0, 9, lambda _, total: (y * total[:, None]).max(1), y[:, 0])

    source, told = lower(both, X, Y), []
    first = tk.compile(source, tune_seconds=55, progress=lambda *x: told.append(x))
    assert len(machine.timed) == 55
    assert [x[1:] for x in told if x[0] == "tuning"][-2:] == [(53, 55), (54, 55)]
    (winner,) = first.report.winners
    assert winner.before == pytest.approx(Y.size * 1e-6)
    assert choices(tk.compile(source, tune=True)) == [FAVOURITE] * 2


def test_a_kernel_that_outlasts_the_budget_gets_one_turn(machine):
    tk.compile(SUMS, tune_seconds=0.5)
    assert len(machine.timed) == 1


def test_a_kernel_whose_arrays_do_not_fit_here_is_left_alone(monkeypatch):
    source = lower(lambda x, y: (x.sum(1), y.sum(1)), jax.ShapeDtypeStruct((1 << 13, 1 << 12), "f4"), X)
    monkeypatch.setattr(memory, "available_bytes", lambda: 100 << 20)
    (winner,) = tk.compile(source, tune=True).report.winners
    assert winner.before == pytest.approx(X.size * 1e-6)


def test_failing_on_a_miss_compiles_no_candidate(machine):
    with pytest.raises(tk.CompileError, match="failing on a miss"):
        tk.compile(SUMS, tune=True, fail_on_miss=True)
    assert not machine.timed


def open_sums():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 333"), np.float32)
    return jax.export.export(jax.jit(lambda x: x.sum(1)))(spec)


INDICES = np.arange(99, dtype=np.uint32)
FOREIGN = "aarch64" if os.uname().machine == "x86_64" else "x86-64-v3"


@pytest.mark.parametrize(
    ("source", "targets"),
    [
        (lambda: lower(lambda x, i: x.at[i].get(mode="clip"), X, INDICES), "host"),
        (lambda: lower(lambda x, i, u: x.at[i].add(u), X[0], INDICES, X[1, :99]), "host"),
        (lambda: lower(jnp.sort, X), "host"),
        (open_sums, "host"),
        (lambda: SUMS, [FOREIGN, "gpu-sim"]),
    ],
)
def test_what_cannot_be_timed_fairly_here_is_left_alone(source, targets, machine):
    source = source()
    tuned = tk.compile(source, targets, tune=True)
    assert (machine.timed, tuned.to_bytes()) == ([], tk.compile(source, targets).to_bytes())


def test_users_code_never_gets_made_up_data(machine, tmp_path):
    tk.compile(SUMS, dump_dir=tmp_path / "dump")
    (text,) = (x for x in (tmp_path / "dump").glob("*/*.ll") if x.stem != "host")
    tk.compile(SUMS, tune=True, substitute={text.stem: text})
    assert not machine.timed


def test_a_slice_at_one_position_is_tuned():
    tuned = tk.compile(lower(lambda x, i: x[i].sum(1), np.stack([X, -X]), np.int32(0)), tune=True)
    assert choices(tuned) == [FAVOURITE]
    np.testing.assert_array_equal(tuned(np.stack([X, -X]), 1)[0], -X.sum(1))


def test_only_the_variant_that_runs_here_changes(machine):
    plain, tuned = (tk.compile(SUMS, "cpu", tune=x) for x in (False, True))
    pairs = zip(plain._program.artifact.variants, tuned._program.artifact.variants, strict=True)
    assert [x.target for x, y in pairs if x != y] == [tuned.target]


def test_the_variant_that_runs_here_need_not_extend_the_best_level(monkeypatch):
    features = {x for name in ("x86-64-v4", "x86-64-v3-vnni") for x in RANKED_TARGETS[name].features}
    monkeypatch.setattr(search, "this_machine", lambda: cpu.Machine("x86_64", frozenset(features)))
    asked, tuning_key = [], keys.tuning_key
    monkeypatch.setattr(keys, "tuning_key", lambda *parts: asked.append(parts[1].name) or tuning_key(*parts))
    tk.compile(SUMS, ["x86-64-v2", "x86-64-v3-vnni"], tune_seconds=0)
    assert asked == ["x86-64-v3-vnni"]


def test_the_doctor_does_not_tune(machine, monkeypatch):
    monkeypatch.setenv("TENSORKILN_TUNE", "1")
    assert CliRunner().invoke(doctor_command.command, ["--device", "cpu"]).exit_code == 0
    assert not machine.timed


def test_jax_programs_and_the_command_are_tuned_too(machine, monkeypatch, tmp_path):
    np.testing.assert_array_equal(tk.jit(lambda x: x.sum(1), tune=True)(X), X.sum(1))
    assert any(job.pins for job in machine.timed)
    (source := tmp_path / "sums.mlir").write_text(lower(lambda x: x.sum(0), X).as_text())
    assert (
        f": {FAVOURITE}, not " in CliRunner().invoke(compile_command.command, [str(source), "--tune"]).output
    )
    monkeypatch.setenv("TENSORKILN_TUNE", "1")
    assert choices(compile_hosted(SUMS)) == [FAVOURITE]
    assert choices(tk.compile(SUMS, tune=False)) == []


@pytest.mark.parametrize(
    "options",
    [{"tune": 30}, *({"tune_seconds": x} for x in (-1, float("nan"), float("inf"), "long", [1], True))],
)
def test_bad_options_are_refused(options):
    with pytest.raises(tk.CompileError, match=r"tun(e|ing) must be"):
        tk.compile(program("abs"), **options)


@pytest.mark.parametrize(
    ("challengers", "wanted"),
    [
        ({"slow": [2], "fast": [0.9], "fastest": [0.8]}, "fastest"),
        ({"disturbed": [0.9] * 7 + [3]}, "disturbed"),
        ({"level": [0.99]}, None),
        ({"erratic": [0.5, 0.5, 1.1]}, None),
        ({"lucky at first": [0.5] * 3 + [1] * 99}, None),
        ({}, None),
    ],
)
def test_only_a_clear_win_counts_on_a_machine_that_drifts(challengers, wanted):
    times = {name: itertools.cycle(own) for name, own in ({"holder": [1]} | challengers).items()}
    pace = (0.995**n for n in itertools.count())
    won = race("holder", list(challengers), lambda name: next(times[name]) * next(pace))
    assert (won and won[0]) == wanted
