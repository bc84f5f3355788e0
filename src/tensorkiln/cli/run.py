"""`tensorkiln run`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from tensorkiln.cli import options, text

if TYPE_CHECKING:
    from tensorkiln.base.signature import ArraySpec
    from tensorkiln.cli.array_files import Array
    from tensorkiln.cli.calling import Callee
    from tensorkiln.runtime.executable import Executable


@click.command("run")
@options.to_call_a_model
@click.option(
    "-o",
    "--output",
    type=options.path,
    metavar="FILE",
    help="Write the results as .npz, .npy or .safetensors.",
)
@click.option(
    "--save-state",
    type=options.path,
    metavar="FILE",
    help="Write the state afterwards, as .npz or .safetensors.",
)
@click.option(
    "--check", is_flag=True, help="Compare the GPU's results with the CPU's, and fail if they differ."
)
@click.option(
    "--tolerance", type=float, help="The largest error of a float that --check allows. [default: by type]"
)
def command(
    model: str,
    inputs: tuple[str, ...],
    entry: str | None,
    weights: str | None,
    state: str | None,
    random: bool,
    seed: int,
    size: int,
    threads: int | None,
    device: str,
    output: str | None,
    save_state: str | None,
    check: bool,
    tolerance: float | None,
) -> None:
    """Run a .kiln file once, and print or save its results.

    INPUTS are .npz and .safetensors files, whose arrays match arguments by name or by number
    (arr_0, arr_1, ...), and .npy files, which fill the remaining arguments in order. - is standard input.
    """
    import numpy as np

    from tensorkiln.cli import array_files, calling, matching
    from tensorkiln.cli.interrupting import interruptibly
    from tensorkiln.runtime.executable import Executable
    from tensorkiln.runtime.files import open_file

    if tolerance is not None and not (check and tolerance >= 0):
        raise click.UsageError("--tolerance must be at least 0, and goes only with --check")
    if output and save_state and os.path.realpath(output) == os.path.realpath(save_state):
        raise click.UsageError("-o and --save-state name the same file")
    executable = Executable(open_file(model, threads), device=device, threads=threads)
    outline = executable._program.outline
    given = entry, calling.read_weights(outline, weights), calling.read_state(outline, state)
    callee = calling.Callee(executable, *given)
    on_cpu = calling.Callee(_cpu_variant(executable, threads), *given) if check else None
    specs = callee.result_specs
    if output is not None:
        options.check_output(output, [model, *inputs, weights, state])
        array_files.check_writable(output, len(specs))
    if save_state is not None:  # It may replace the state that it started from.
        options.check_output(save_state, [model, *inputs, weights], "--save-state")
        array_files.check_names_writable(save_state, calling.state_names(outline, "--save-state"))
    arrays = matching.gather(callee.entry, inputs, seed if random else None, size)
    results = interruptibly(lambda: callee.run(arrays))
    if on_cpu:
        _check(callee, results, on_cpu, interruptibly(lambda: on_cpu.run(arrays)), tolerance)
    if output is not None:
        array_files.write_results(output, results, [spec.name for spec in specs])
    elif not check:
        for index, (spec, result) in enumerate(zip(specs, results, strict=True)):
            click.echo(f"{_title(index, spec, result)}\n{np.array2string(result, threshold=200)}")
    if save_state is not None:  # Last, so that a command that failed can be run again.
        array_files.write(save_state, {x.name or "": callee.read_state(x.name) for x in outline.state})


def _title(index: int, spec: ArraySpec, result: Array) -> str:
    from tensorkiln.runtime.arguments import describe

    name = f" ({text.printable(spec.name)})" if spec.name else ""
    return f"result {index}{name}: {describe(result)}"


def _cpu_variant(executable: Executable, threads: int | None) -> Executable:
    from tensorkiln.runtime.executable import Executable

    if executable.device == "cpu":
        raise click.ClickException(
            "--check needs a GPU, but the file runs on the CPU here; `tensorkiln inspect` says why. "
            "For the simulator, give --device gpu-sim"
        )
    on_cpu = Executable(executable._program.file, device="cpu", threads=threads)
    if on_cpu.target is None:
        raise click.ClickException(
            f"--check needs a CPU variant that runs here; compile with --target cpu,{executable.target}"
        )
    return on_cpu


def _check(
    on_gpu: Callee, found: Sequence[Array], on_cpu: Callee, expected: Sequence[Array], tolerance: float | None
) -> None:
    """Reports on each result, and on the state that the entry writes."""
    specs, states = on_gpu.result_specs, on_gpu.changed_state
    results_differing = sum(
        _differs(_title(index, spec, result), spec, result, wanted, tolerance)
        for index, (spec, result, wanted) in enumerate(zip(specs, found, expected, strict=True))
    )
    states_differing = 0
    for spec in states:
        title = text.printable(f"state {spec.name}: {spec}")
        states_differing += _differs(
            title, spec, on_gpu.read_state(spec.name), on_cpu.read_state(spec.name), tolerance
        )
    gpu = f"{on_gpu.executable.target} on {on_gpu.executable.device}"
    cpu = f"{on_cpu.executable.target} on the CPU"
    if results_differing or states_differing:
        counts = f"{results_differing} of {text.counted(len(specs), 'result')}"
        if states:
            counts += f" and {states_differing} of {text.counted(len(states), 'array')} of state"
        raise click.ClickException(f"{gpu} differs from {cpu} in {counts}")
    click.echo(f"{gpu} agrees with {cpu}")


def _differs(title: str, spec: ArraySpec, found: Array, expected: Array, tolerance: float | None) -> bool:
    from tensorkiln.runtime.comparing import compare, usual_tolerance

    allowed = usual_tolerance(spec.dtype) if tolerance is None else tolerance
    error, problem, _ = compare(found, expected, allowed)
    size = f", with an error of {error:.2g} where {allowed:.2g} is allowed" if allowed and error else ""
    if problem:
        verdict = f"DIFFERS{size if spec.dtype.is_float or spec.dtype.is_complex else ''}; {problem}"
    else:
        verdict = f"agrees{size}" if error else "is equal"
    click.echo(f"{title} {verdict}")
    return bool(problem)
