"""Imports run one way, and each outside tool has one home."""

import ast
from pathlib import Path

import pytest

import tensorkiln

SOURCE = Path(tensorkiln.__file__).parent
ON_THE_IR = {"base", "ir"}
MAY_IMPORT = {
    "base": set(),
    **{name: {"base"} for name in ("ir", "toolchain", "cache", "artifact")},
    **dict.fromkeys(("frontend", "passes", "fusion", "planning", "schedule", "codegen"), ON_THE_IR),
    "linking": {*ON_THE_IR, "codegen", "toolchain"},
    "runtime": {"base", "artifact"},
    "export": {"base", "artifact", "runtime", "toolchain"},
}
WIRING = {"pipeline", "tracing", "cli", "__init__", "__main__"}
HOMES = {
    "jaxlib": {"frontend"},
    "llvmlite": {"toolchain"},
    "ziglang": {"toolchain"},
    "torch": {"frontend", "tracing"},
    "onnx": {"frontend"},
    "jax": {"frontend", "tracing"},
}


def imports_of(path):
    """The dotted names that the file imports anywhere, as lists."""
    package = ["tensorkiln", *path.relative_to(SOURCE).parent.parts]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            yield from ([*start, *filter(None, (node.module or "").split(".")), x.name] for x in node.names)


IMPORTS = [
    (path.relative_to(SOURCE).with_suffix("").parts, name)
    for path in sorted(SOURCE.rglob("*.py"))
    for name in imports_of(path)
]


def test_every_package_has_a_place_in_the_table():
    assert {file[0] for file, _ in IMPORTS} == {*MAY_IMPORT, *WIRING}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_what_lies_below_it(package):
    allowed = {package, *MAY_IMPORT[package]}
    ours = [(file, name) for file, name in IMPORTS if file[0] == package and name[0] == "tensorkiln"]
    assert not [(file, name) for file, name in ours if allowed.isdisjoint(name[1:2])]


def test_the_schedules_of_different_machines_know_nothing_of_each_other():
    pairs = ((file, name) for file, name in IMPORTS if file[0] == "schedule" and name[1:2] == ["schedule"])
    assert not [(file, name) for file, name in pairs if name[2] in ("cpu", "gpu") and name[2] != file[1]]


ON_THE_OPS = {"ops", "shapes", "refusals"}
FRONT_END_PARTS = {
    "shapes": {"reading", "refusals"},
    "ops": {"shapes", "refusals"},
    "reading": {*ON_THE_OPS, "pytorch", "onnx"},  # Only to name their types, and to hand them their sources.
    "pytorch": {*ON_THE_OPS, "reading"},
    "onnx": {*ON_THE_OPS, "reading"},
}


@pytest.mark.parametrize(("part", "below"), FRONT_END_PARTS.items())
def test_these_parts_of_the_front_end_know_nothing_of_mlir_and_its_rules(part, below):
    names = [name for file, name in IMPORTS if file[:2] == ("frontend", part)]
    assert {name[2] for name in names if name[1:2] == ["frontend"]} <= {part, *below}
    assert part == "reading" or {name[0] for name in names}.isdisjoint({"jax", "jaxlib"})


@pytest.mark.parametrize("tool", HOMES)
def test_an_outside_tool_is_imported_only_in_its_home(tool):
    assert {file[0] for file, name in IMPORTS if name[0] == tool} <= HOMES[tool]
