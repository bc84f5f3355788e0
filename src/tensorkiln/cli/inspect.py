"""`tensorkiln inspect`."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from tensorkiln.base.errors import Error
from tensorkiln.cli import options, text

if TYPE_CHECKING:
    from tensorkiln.artifact.model import Artifact
    from tensorkiln.base.signature import ArraySpec, Outline


class _Verdict(NamedTuple):
    """On one target of one variant."""

    variant: int
    target: str
    reason: str | None  # Why it was not chosen.
    is_repeat: bool  # Of a target that the file also has for this kind of host.


@click.command("inspect")
@click.argument("model", type=options.path)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--extract",
    type=options.path,
    metavar="DIR",
    help="Write the program's text and all of its code here, as files.",
)
@click.option("--device", default="auto", show_default=True, help="Choose the variant for this device.")
def command(model: str, as_json: bool, extract: str | None, device: str) -> None:
    """Check and describe a .kiln file, running none of its code."""
    import json

    from tensorkiln.artifact import manifest
    from tensorkiln.runtime import cpu
    from tensorkiln.runtime.files import open_file
    from tensorkiln.runtime.programs import check_device

    check_device(device)
    file = open_file(model)
    artifact = manifest.from_members(file.member)
    explained, advice = file.explain(device)
    verdicts = [_Verdict(*verdict) for verdict in explained]
    facts = _facts(artifact, file.choose(device), verdicts)
    facts["format_version"] = manifest.read_manifest(file.member)["format_version"]
    if extract is not None:
        facts["extracted"] = list(_extract(artifact, extract))
    if as_json:
        click.echo(json.dumps(facts, indent=2))
        return
    lines = [*_interface_lines(artifact, facts), *_variant_lines(artifact, verdicts, facts)]
    if facts["selected"] is None:
        sentences = [cpu.advice() if device in ("auto", "cpu") else "", *advice.split("\n")]
        lines.append(" ".join(filter(None, ["No variant runs here.", *sentences])))
    lines += [f"wrote {path}" for path in facts.get("extracted", ())]
    click.echo("\n".join(map(text.printable, lines)))


def _facts(
    artifact: Artifact, choice: tuple[int, str, str] | None, verdicts: Sequence[_Verdict]
) -> dict[str, Any]:
    """The manifest, with the default entry also where format 1 has its only one."""
    from tensorkiln.artifact import manifest
    from tensorkiln.runtime import cpu

    facts = manifest.describe(artifact)
    chosen, target, device = choice or (None, None, None)
    default = next((n for n, entry in enumerate(facts["entries"]) if entry["name"] == "main"), 0)
    for number, (described, variant) in enumerate(zip(facts["variants"], artifact.variants, strict=True)):
        reasons = dict.fromkeys(str(verdict.reason) for verdict in verdicts if verdict.variant == number)
        described.update(
            {key: value for key, value in described["entries"][default].items() if value or key != "work"},
            code_bytes=len(variant.code) + (len(variant.device.image) if variant.device else 0),
            selected=number == chosen,
            reason=None if number == chosen else "; ".join(reasons),
        )
    return facts | {
        "signature": {key: facts["entries"][default][key] for key in ("name", "arguments", "results")},
        "targets": {verdict.target: verdict.reason for verdict in verdicts if not verdict.is_repeat},
        "selected": target,
        "device": device,
        "host": next(iter(cpu.this_machine().targets), None),
    }


def _interface_lines(artifact: Artifact, facts: dict[str, Any]) -> Iterator[str]:
    outline = artifact.outline
    names = [entry.signature.name for entry in outline.entries]
    yield f"function   {names[0]}" if len(names) == 1 else f"entries    {', '.join(names)}"
    yield f"format     version {facts['format_version']}"
    yield f"weights    {text.size(artifact.constants.size)}"
    yield f"subnormals {'flushed to zero' if artifact.ftz else 'kept'}"
    for title, specs in (("external weights", [x.spec for x in outline.weights]), ("state", outline.state)):
        if specs:
            size = sum(math.prod(x or 0 for x in spec.shape or ()) * spec.dtype.itemsize for spec in specs)
            yield f"{title}, {text.size(size)}"
            yield from _array_lines(specs)
    for number, name in enumerate(names):
        if len(names) > 1:
            yield f"entry {name}"
        yield from ("  " * (len(names) > 1) + line for line in _entry_lines(outline, number))


def _entry_lines(outline: Outline, number: int) -> Iterator[str]:
    from tensorkiln.base.names import quoted

    signature, reads, writes, _ = outline.entries[number]
    for title, specs in (("arguments", signature.arguments), ("results", signature.results)):
        yield title if specs else f"{title:<10} none"
        yield from _array_lines(specs)
    for title, positions in (("reads", [x for x in reads if x not in writes]), ("updates", writes)):
        if positions:
            yield f"{title:<10} {quoted([outline.state[x].name or '' for x in positions])}"


def _array_lines(specs: Sequence[ArraySpec]) -> Iterator[str]:
    width = max((len(str(spec)) for spec in specs), default=0)
    for index, spec in enumerate(specs):
        yield f"  {index:>3}  {spec!s:<{width}}  {spec.name or ''}".rstrip()


def _variant_lines(artifact: Artifact, verdicts: Sequence[_Verdict], facts: dict[str, Any]) -> Iterator[str]:
    here = "runs here"
    if facts["device"] not in (None, "cpu"):
        from tensorkiln.runtime.gpus import gpu_labelled

        here += f", on {gpu_labelled(facts['device'])}"
    width = max([10, *(len(variant.target) for variant in artifact.variants)])
    indent = " " * (width + 3)
    yield "variants"
    for number, (described, variant) in enumerate(zip(facts["variants"], artifact.variants, strict=True)):
        arenas = [
            "sized at run time" if x.arena_bytes is None else text.size(x.arena_bytes)
            for x in variant.entries
        ]
        parts = [text.counted(variant.kernels, "kernel"), f"code {text.size(described['code_bytes'])}"]
        parts += [f"arena {arenas[0]}"] if len(arenas) == 1 else []
        parts += [f"for {variant.architecture} hosts"] if variant.device else []
        yield f"  {variant.target:<{width}} {', '.join(parts)}"
        if len(arenas) > 1:
            pairs = zip(artifact.outline.entries, arenas, strict=True)
            yield f"{indent}arenas: {', '.join(f'{x.signature.name} {arena}' for x, arena in pairs)}"
        if variant.objects:
            yield f"{indent}objects: {', '.join(linked.name for linked in variant.objects)}"
        for owner, target, reason, is_repeat in verdicts:
            if owner == number and not is_repeat:
                yield f"{indent}{f'{target} ' if variant.device else ''}{reason or here}"


def _code_files(artifact: Artifact) -> Iterator[tuple[str, str, bytes]]:
    from tensorkiln.artifact import images, manifest

    for variant in artifact.variants:
        if (device := variant.device) is None:
            yield variant.target, "so", variant.code
            continue
        yield f"{variant.target}-host-{variant.architecture}", "so", variant.code
        name = variant.target + f"-{variant.architecture}" * (device.platform == "gpu-sim")
        yield name, manifest.IMAGE_SUFFIXES.get(device.platform, "bin"), device.image
        yield from images.parts(device)


def _extract(artifact: Artifact, directory: str) -> Iterator[str]:
    from tensorkiln.artifact.atomic import replacing

    parts = {"program.txt": artifact.program.encode()}
    for name, extension, data in _code_files(artifact):
        # The name comes from the file, and must not lead out of the directory.
        stem = re.sub(r"^-|[^A-Za-z0-9_+-]", "_", name)[:64] or "_"
        while parts.get(f"{stem}.{extension}", data) != data:
            stem += "_"
        parts[f"{stem}.{extension}"] = data
    try:
        os.makedirs(directory, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot create the directory {directory}: {error.strerror}") from error
    for name, data in parts.items():
        path = os.path.join(directory, name)
        with replacing(path) as file:
            file.write(data)
        yield path
