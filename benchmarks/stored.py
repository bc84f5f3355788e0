"""Exports and converted models, kept under build/ so that a second run only measures."""

import warnings
from collections.abc import Callable
from pathlib import Path

import click

import tensorkiln as tk
from benchmarks.worker import ROOT
from tensorkiln.pipeline.keys import compiler_digest

folder_option = click.option(
    "--folder",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=ROOT / "build" / "benchmarks",
    show_default="build/benchmarks",
    help="Where converted models are kept.",
)


def stored(path: Path, write: Callable[[Path], object]) -> Path:
    """Writes the file unless it is there. An interrupted run leaves none."""
    if not path.exists():
        click.echo(f"making {path.name}", err=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        write(draft := path.with_name(f"draft-{path.name}"))
        draft.rename(path)
    return path


def exported(path: Path, export: Callable[[], object]) -> Path:
    import torch

    def write(draft: Path) -> None:
        with warnings.catch_warnings(action="ignore"):
            torch.export.save(export(), draft)

    return stored(path, write)


def compiled(stem: Path, source: Callable[[], object], **options: str) -> Path:
    """The .kiln file, made again whenever the compiler's source has changed."""
    name = "-".join([stem.name, *(options.values() or ["f32"])])
    path = stem.with_name(f"{name}.{compiler_digest()[:12]}.kiln")
    for stale in set(stem.parent.glob(f"{name}.*.kiln")) - {path}:
        stale.unlink()
    return stored(path, lambda draft: tk.compile(source(), **options).save(draft))
