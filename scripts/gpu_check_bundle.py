"""Writes a folder that checks and times tensorkiln on a machine with a GPU: `python check.py` in it.

It holds the benchmarks, the op sweeps, a module and some random programs, compiled. To stay small it holds
only the start of a large input, which `check.py` repeats, and only a digest of each expected result.
"""

import argparse
import gzip
import hashlib
import json
import os
import platform
import re
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import tensorkiln as tk  # noqa: E402
from benchmarks import lowering, workloads  # noqa: E402
from benchmarks.workloads import large  # noqa: E402
from scripts.gpu_check import decoder, digests, matches  # noqa: E402
from scripts.gpu_check_candidates import write_candidates  # noqa: E402
from scripts.gpu_check_sweeps import SWEEPS  # noqa: E402
from tensorkiln.base.targets import GpuTarget  # noqa: E402
from tensorkiln.pipeline.selection import select_targets  # noqa: E402
from tensorkiln.runtime.cpu import host_target  # noqa: E402
from tests.fuzz import generator, thresholds  # noqa: E402

TARGETS = "sm_90a,sm_80,sm_90,compute_90,gfx942"
REFERENCE = "aarch64" if platform.machine() == "aarch64" else "x86-64-v3"  # They have the GPUs' formulas.
MOST_BYTES = 54_000_000  # With the tree, under 60 MB.
PERIOD = 2053  # A prime, so that the rows of a repeated input differ.
KEPT_WHOLE = ("cholesky/",)  # Their inputs have a structure that repeating would break.
SOURCES = ("scripts/gpu_check", "benchmarks", "examples/sentence_embedding", "tests/fuzz", "tests/support")
BUILT = shutil.ignore_patterns("__pycache__", "*.so", "*.kiln")
CHECK = 'from scripts.gpu_check.main import main\n\nif __name__ == "__main__":\n    main()\n'


def write_text(folder, text):
    (folder / "program.mlir.gz").write_bytes(gzip.compress(text.encode()))


def write_benchmark(name, build, folder):
    """Each writer leaves the program's text in the folder, and returns what else `check.py` must know."""
    program = build(np.random.default_rng(0))
    arrays, structure = jax.tree.flatten(program.arguments)
    shapes, is_narrow = [array.shape for array in arrays], name in large.NARROW
    if not is_narrow:
        starts = [array.ravel()[: None if name.startswith(KEPT_WHOLE) else PERIOD] for array in arrays]
        program = replace(program, arguments=structure.unflatten(map(np.resize, starts, shapes)))
        np.savez_compressed(folder / "inputs.npz", *starts)
        expected = lowering.evaluate_in_float64(replace(program, function=large.for_xla(program)))
        np.savez_compressed(folder / "expected.npz", *map(digests.digest, expected))
    text, work = lowering.trace(program)
    if "external_weights" in getattr(program, "options", {}):  # This text names the arguments.
        text = jax.jit(program.function).lower(*program.arguments).as_text(debug_info=True)
    write_text(folder, text)
    return {
        "kind": "narrow" if is_narrow else "benchmark",
        "shapes": shapes,
        "tolerance": program.tolerance,
        "carried": list(program.carried.items()),
        "traffic": work.traffic,
        "operations": work.operations,
        "in_torch": bool(getattr(program, "in_torch", None)),
        "options": getattr(program, "options", {}),
    }


def write_sweep(build, folder):
    text, data, results = build()
    write_text(folder, text)
    return {"kind": "sweep", "data": data, "results": results}


def write_random(seed, folder):
    write_text(folder, generator.generate(seed).text())
    return {"kind": "random", "seed": seed}


def list_writers(seeds):
    benchmarks = large.WORKLOADS | workloads.ALL
    return (
        {name: partial(write_benchmark, name, build) for name, build in benchmarks.items()}
        | {name: partial(write_sweep, build) for name, build in SWEEPS.items()}
        | {"module/decoder": lambda folder: {"kind": "module", "tolerance": 1e-4}}
        | {f"random/{seed:04}": partial(write_random, seed) for seed in seeds}
    )


def compile_case(case, label, targets, bundle, most):
    """The case under that label. A program that does not compile is kept, as a case that fails.

    `most` limits the other candidates: those of each decision, and the kernels that have any.
    """
    suffix, folder = label and f"@{label}", bundle / "cases" / case["folder"]
    case = {key: value for key, value in case.items() if key not in ("failure", "candidates")}
    case |= {
        "name": case["source"] + suffix,
        "label": label,
        "targets": targets,
        "file": f"program{suffix}.kiln.gz",
    }
    if case["kind"] == "module":
        source, options = decoder.sources(), decoder.OPTIONS
    else:
        source = gzip.decompress((folder / "program.mlir.gz").read_bytes()).decode()
        options = case.get("options", {})
    is_lowered = case["kind"] == "random" and case["seed"] % 5 < 2  # As in the fuzzer.
    try:
        with ExitStack() as stack:
            if is_lowered:  # Neither workers nor the cache would know.
                stack.enter_context(thresholds.lowered(case["seed"]))
                stack.enter_context(mock.patch.dict(os.environ, TENSORKILN_COMPILE_JOBS="1"))
            targets += f",{REFERENCE}" * (case["kind"] in ("sweep", "module"))
            data = tk.compile(source, targets, cache=not is_lowered, **options).to_bytes()
    except Exception as error:
        case["failure"], data = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}", b""
    (folder / case["file"]).write_bytes(gzip.compress(data, 6))
    (others := folder / f"candidates{suffix}.xz").unlink(missing_ok=True)
    gpus = [x.name for x in select_targets(targets, host_target()).targets if isinstance(x, GpuTarget)]
    if "traffic" in case and data and gpus and 0 not in most:
        tuned = targets.split(",")[0] if targets.split(",")[0] in gpus else gpus[0]
        case |= {"tuned": tuned, "candidates": write_candidates(others, source, tuned, options, *most)}
    return case | {"stamp": hashlib.sha256(data).hexdigest()[:16]}


def copy_sources(bundle):
    (bundle / "check.py").write_text(CHECK)
    for name, source in {"tensorkiln": Path(tk.__file__).parent, **{x: ROOT / x for x in SOURCES}}.items():
        shutil.rmtree(bundle / name, ignore_errors=True)
        shutil.copytree(source, bundle / name, ignore=BUILT)
        # Without this, an installed package called `tests` or `scripts` would come first.
        (bundle / name.split("/")[0] / "__init__.py").touch()
    # The fuzzer's check compiles nothing there, and should not need the compiler's packages.
    (bundle / "tests" / "support" / "jax_programs.py").write_text("compiled = None\n")


def fill(bundle, writers, cases, options):
    """Writes the chosen cases among `cases`, which are those that the bundle already has, by name."""
    labels = options.target
    usual = next((case["targets"] for case in cases.values() if not case["label"]), TARGETS)
    for number, (name, write) in enumerate(writers.items(), 1):
        started, earlier = time.monotonic(), [case for case in cases.values() if case["source"] == name]
        if not earlier:
            folder = bundle / "cases" / name.replace("/", "-")
            folder.mkdir(parents=True, exist_ok=True)
        base = earlier[0] if earlier else {"source": name, "folder": folder.name} | write(folder)
        for label, targets in (labels or {x["label"]: x["targets"] for x in earlier} or {"": usual}).items():
            case = compile_case(base, label, targets, bundle, (options.candidates, options.kernels))
            cases[case["name"]] = case
        print(f"[{number}/{len(writers)}] {name}, {time.monotonic() - started:.1f} s", flush=True)
    (bundle / "cases.json").write_text(json.dumps(list(cases.values())))
    copy_sources(bundle)


def labelled_targets(text):
    label, _, targets = text.rpartition("=")
    if not re.fullmatch(r"[\w.-]*", label):
        raise argparse.ArgumentTypeError(f"{label!r} cannot be part of a file's name")
    select_targets(targets, host_target())
    return label, targets


def is_bundle(folder):
    return (folder / "cases.json").exists() and (folder / "check.py").exists()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", help="only the cases whose names contain one of these")
    add("--output", type=Path, default=ROOT / "build" / "gpu-check")
    add(
        "--target",
        type=labelled_targets,
        action="append",
        default=[],
        metavar="[LABEL=]TARGETS",
        help=f"default: {TARGETS}. Each LABEL gives a further case, NAME@LABEL",
    )
    add("--random", type=int, default=40, metavar="COUNT", help="random programs; default: %(default)s")
    add("--candidates", type=int, default=3, metavar="COUNT", help="for each decision; default: %(default)s")
    add("--kernels", type=int, metavar="COUNT", help="only so many of each case's have them, the heaviest")
    add("--first-seed", type=int, default=0, help="of the random programs")
    add(
        "--update",
        action="store_true",
        help="keep the bundle's cases, and compile the chosen ones again or add them",
    )
    options = parser.parse_intermixed_args()
    if min(options.candidates, options.kernels or 0) < 0:
        parser.error("a count cannot be negative")
    output, options.target, cases = options.output, dict(options.target), {}
    seeds = range(options.first_seed, options.first_seed + options.random)
    if options.update:
        if not (output / "scripts" / "gpu_check").exists() or not is_bundle(output):
            parser.error(f"{output} is no bundle that can be updated")
        cases = {case["name"]: case for case in json.loads((output / "cases.json").read_text())}
        seeds = sorted({*seeds, *(case["seed"] for case in cases.values() if "seed" in case)})
    elif output.exists() and not (output.is_dir() and (not any(output.iterdir()) or is_bundle(output))):
        parser.error(f"{output} is in the way: it is not an earlier bundle")
    writers = {name: write for name, write in list_writers(seeds).items() if matches(name, options.patterns)}
    if options.update and not options.patterns:
        writers = {
            name: write for name, write in writers.items() if any(x["source"] == name for x in cases.values())
        }
    if not writers:
        parser.error("no case has such a name")

    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        bundle = Path(scratch, "bundle")
        if options.update:
            shutil.copytree(output, bundle, ignore=shutil.ignore_patterns("__pycache__"))
        fill(bundle, writers, cases, options)
        size = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file())
        if size > MOST_BYTES:
            sys.exit(f"the bundle would take {size / 1e6:.1f} MB: name fewer targets, cases or candidates")
        if output.exists():
            shutil.rmtree(output)
        bundle.rename(output)
    print(f"Wrote {output}, {size / 1e6:.1f} MB. Copy it to a machine with a GPU, and run check.py in it.")
    sys.exit(
        "\n".join(f"{x['name']} did not compile: {x['failure']}" for x in cases.values() if "failure" in x)
        or None
    )


if __name__ == "__main__":
    try:
        main()
    except tk.Error as error:
        sys.exit(str(error))
