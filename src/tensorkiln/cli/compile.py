"""`tensorkiln compile`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tensorkiln.base.targets import RANKED_TARGETS
from tensorkiln.cli import options, text

if TYPE_CHECKING:
    from tensorkiln.base.options import OpenShape


@click.command("compile")
@click.argument("sources", metavar="[NAME=]SOURCE...", nargs=-1, required=True, type=options.path)
@click.option(
    "-o", "--output", type=options.path, metavar="FILE", help="The file to write.  [default: SOURCE as .kiln]"
)
@click.option(
    "--target",
    "targets",
    metavar="T,T,...",
    multiple=True,
    help=f"host, {', '.join(RANKED_TARGETS)}, sm_XX, compute_XX, gfxXXX, gpu-sim, "
    "or the groups cpu, cuda, rocm and all.  [default: host]",
)
@click.option(
    "--entry",
    "functions",
    metavar="NAME",
    multiple=True,
    help="The function to compile; several become the entries of one file.  [default: main]",
)
@click.option(
    "--state",
    metavar="NAME",
    multiple=True,
    help="This argument, with all under it, is state, which the result of the same name updates.",
)
@click.option(
    "--initial-state",
    type=options.path,
    metavar="FILE",
    help="The state's first values, as .npz or .safetensors.  [default: zeros]",
)
@click.option(
    "--external-weights", is_flag=True, help="Leave the weights that a model holds out of the file."
)
@click.option(
    "--weight",
    "weights",
    metavar="NAME",
    multiple=True,
    help="This argument, with all under it, is an external weight, given once when the file is loaded.",
)
@click.option("--no-cache", is_flag=True, help="Neither read nor write the kernel cache.")
@click.option("--cache-dir", type=options.path, metavar="DIR", help="Keep the kernel cache here.")
@click.option(
    "--remote-cache", metavar="URL", help="Share kernels through this directory, s3:// or https:// URL."
)
@click.option("--remote-read-only", is_flag=True, help="Add nothing to the remote cache.")
@click.option("--fail-on-miss", is_flag=True, help="Fail rather than compile a kernel that is not cached.")
@click.option("--explain-misses", is_flag=True, help="Say why each compiled kernel was not in the cache.")
@click.option(
    "--shape",
    "shapes",
    metavar="[ENTRY:][ARG=]8x128",
    multiple=True,
    help="Fix the open sizes of an argument, by position or name, or else of the next one that has any.",
)
@click.option(
    "--link",
    metavar="[T,T=]FILE",
    multiple=True,
    help="C, LLVM IR or bitcode for custom calls, ahead of the program's objects; for those targets only.",
)
@click.option("--object-path", metavar="DIR", multiple=True, help="Look for objects and headers here too.")
@click.option(
    "--substitute",
    metavar="KERNEL=FILE",
    multiple=True,
    help="Replace a kernel with a .ll, .ptx, .cubin or .hsaco.",
)
@click.option("--precision", type=click.Choice(["bf16", "tf32"]), help="Let products round their operands.")
@click.option("--quantize", type=click.Choice(["int8", "int4"]), help="Store products' weights in this type.")
@click.option("--tune", is_flag=True, help="Time kernels' candidates here, and remember the winners.")
@click.option("--tune-seconds", type=float, metavar="S", help="Tune for at most so long.  [default: 60]")
@click.option("--check-indices", is_flag=True, help="Make an index out of range an error (PyTorch and ONNX).")
@click.option("--ftz", is_flag=True, help="Flush subnormal numbers to zero.")
@click.option(
    "--ptxas", type=options.path, metavar="FILE", help="Try this NVIDIA assembler before any other."
)
@click.option("--dump-dir", type=options.path, metavar="DIR", help="Write every stage of the compile here.")
def command(
    sources: tuple[str, ...],
    output: str | None,
    targets: tuple[str, ...],
    functions: tuple[str, ...],
    state: tuple[str, ...],
    initial_state: str | None,
    external_weights: bool,
    weights: tuple[str, ...],
    no_cache: bool,
    cache_dir: str | None,
    remote_cache: str | None,
    remote_read_only: bool,
    fail_on_miss: bool,
    explain_misses: bool,
    shapes: tuple[str, ...],
    link: tuple[str, ...],
    object_path: tuple[str, ...],
    substitute: tuple[str, ...],
    precision: str | None,
    quantize: str | None,
    tune: bool,
    tune_seconds: float | None,
    check_indices: bool,
    ftz: bool,
    ptxas: str | None,
    dump_dir: str | None,
) -> None:
    """Compile a program to a .kiln file.

    SOURCE is StableHLO, HLO, a JAX export, a .pt2 or an .onnx file, or - for standard input. Several, each as
    NAME=SOURCE, become the entries of one file.
    """
    named = _name_sources(sources)
    paths = list(named.values() or sources)
    if named and len(functions) > 1:
        raise click.UsageError("with NAME=SOURCE, --entry names one function, which every source has")
    entries = list(named or (functions if len(functions) > 1 else ()))
    fixed: Any = _read_shapes_by_entry(shapes, entries) if entries else _read_shapes(shapes)
    if output is None and len(paths) > 1:
        raise click.UsageError("name the output with -o when there are several sources")
    if output is None and paths == ["-"]:
        raise click.UsageError("name the output with -o when the source is standard input")
    if [*paths, initial_state].count("-") > 1:
        raise click.UsageError("standard input can be read only once")
    if no_cache and cache_dir:
        raise click.UsageError("--no-cache and --cache-dir contradict each other")
    if external_weights and weights:
        raise click.UsageError("give --external-weights for a model's own weights, or --weight, but not both")
    output = output or os.path.splitext(paths[0])[0] + ".kiln"
    options.check_output(output, [*paths, *link, initial_state])

    from tensorkiln import pipeline
    from tensorkiln.cache.settings import RemoteCache
    from tensorkiln.frontend.reading.source import read_stream

    url = os.environ.get("TENSORKILN_REMOTE_CACHE", "").strip() if remote_cache is None else remote_cache
    remote = RemoteCache(url, read_only=True) if remote_read_only else remote_cache
    programs = [read_stream(sys.stdin.buffer, "<stdin>") if path == "-" else Path(path) for path in paths]
    initial: dict[str, object] = dict.fromkeys(state)
    if initial_state is not None:
        from tensorkiln.cli.array_files import read_named

        initial.update(read_named(initial_state))
    with _progress() as progress:
        executable = pipeline.compile(
            dict(zip(named, programs, strict=True)) if named else programs[0],
            targets=",".join(targets or ["host"]).split(","),
            entry=functions if len(functions) > 1 else next(iter(functions), None),
            state=initial,
            external_weights=external_weights or weights,
            cache=cache_dir or not no_cache,
            shapes=fixed,
            link=list(map(_read_link, link)),
            object_path=[folder for listed in object_path for folder in _read_folders(listed)],
            substitute=list(map(_read_substitute, substitute)),
            precision=precision,
            quantize=quantize,
            tune=tune or None,
            tune_seconds=tune_seconds,
            check_indices=check_indices,
            ftz=ftz,
            ptxas=ptxas,
            dump_dir=dump_dir,
            progress=progress,
            remote_cache=remote,
            fail_on_miss=fail_on_miss or None,
            explain_misses=explain_misses,
        )
    executable.save(output)
    report = executable.report
    assert report is not None
    for miss in report.misses if explain_misses else ():
        click.echo(text.printable(f"missed {miss}"), err=True)
    for winner in report.winners:
        click.echo(text.printable(f"tuned {winner}"), err=True)
    click.echo(
        f"{text.printable(output)}: {text.counted(report.kernels, 'kernel')}, {report.compiled} compiled, "
        f"{text.counted(report.cache_hits, 'cache hit')}, {text.duration(report.seconds)}",
        err=os.path.exists(output) and not os.path.isfile(output),  # The file may be going down a pipe.
    )


def _name_sources(sources: Sequence[str]) -> dict[str, str]:
    """Each entry's path; or nothing, for a single source with no name."""
    named: dict[str, str] = {}
    for given in sources:
        name, _, path = given.partition("=")
        if not (name and path) or os.sep in name or os.path.lexists(given):
            if len(sources) > 1:
                raise click.UsageError(
                    f"with several sources, each must be NAME=SOURCE, but one is {given!r}"
                )
        elif name in named:
            raise click.UsageError(f"two sources are named {name!r}")
        else:
            named[name] = path
    return named


def _read_link(given: str) -> dict[str, object]:
    targets, _, path = given.partition("=")
    is_restricted = path and not os.path.exists(given) and os.sep not in targets
    return {"path": path, "targets": targets} if is_restricted else {"path": given}


def _read_folders(given: str) -> list[str]:
    return [given] if os.path.isdir(given) else list(filter(None, given.split(os.pathsep)))


def _read_substitute(given: str) -> tuple[str, str]:
    kernel, _, path = given.partition("=")
    if not kernel or not path:
        raise click.BadParameter(f"{given!r} is not KERNEL=FILE", param_hint="--substitute")
    return kernel, path


def _read_shapes_by_entry(texts: Sequence[str], entries: Sequence[str]) -> dict[str, object]:
    groups: dict[str, list[str]] = {}
    for given in texts:
        # Names may hold colons themselves.
        entry = max((name for name in entries if given.startswith(f"{name}:")), key=len, default=None)
        if entry is None and len(entries) > 1:
            problem = f"{given!r} must start with the name of an entry, as in {f'{entries[0]}:8x128'!r}"
            raise click.BadParameter(problem, param_hint="'--shape'")
        groups.setdefault(entry or entries[0], []).append(given.removeprefix(f"{entry}:") if entry else given)
    return {entry: _read_shapes(group) for entry, group in groups.items()}


def _read_shapes(texts: Sequence[str]) -> dict[int | str, OpenShape] | list[OpenShape]:
    pairs = []
    for given in texts:
        key, _, sizes = (part.strip() for part in given.rpartition("="))
        words = re.findall(r"[^x,\s]+", sizes.strip("[]()"))
        if not all(word == "?" or re.fullmatch(r"[0-9]{1,18}", word) for word in words):
            problem = f"{given!r} is not like 8x128, 0=8x128 or ids=?x128"
            raise click.BadParameter(problem, param_hint="'--shape'")
        shape = tuple(None if word == "?" else int(word) for word in words)
        pairs.append((int(key) if re.fullmatch(r"[0-9]{1,9}", key) else key, shape))
    if all(key == "" for key, _ in pairs):
        return [shape for _, shape in pairs]
    if "" in dict(pairs) or len(dict(pairs)) < len(pairs):
        raise click.BadParameter("name a different argument in each, or in none", param_hint="'--shape'")
    return dict(pairs)


@contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    with Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=None)

        def show(phase: str, done: int, total: int) -> None:
            # A bar that reached its total would stop its clock, though other phases follow.
            bar.update(task, description=phase, completed=done, total=max(total, done + 0.01))

        yield show
