"""C source and the runtime's core, joined into one relocatable object with no system compiler.

    build_object(output, [source], "x86_64", exported=["my_entry"], folder=folder)

The source may include the headers of `runtime/core` by name.

The object holds only the parts of the runtime that the exported functions reach, and those are local to it,
so any number of such objects link into one program. What it leaves undefined is the C library's, or the
source's own wish.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorkiln.toolchain import elf, zig

CORE = Path(__file__).parents[1] / "runtime" / "core"


def runtime_sources(opens_files: bool = True) -> list[Path]:
    left_out = ["python", "jax", *([] if opens_files else ["file", "model"])]
    return sorted(path for path in CORE.rglob("*.c") if path.relative_to(CORE).parts[0] not in left_out)


def build_object(
    output: Path,
    sources: Sequence[str],
    architecture: str,
    exported: Sequence[str],
    folder: Path,
    opens_files: bool = True,
) -> None:
    """`sources` are C text, compiled in the scratch directory `folder`. Only `exported` stays global.

    Give a function default visibility if a shared library that the object goes into should export it too.
    Sources that open no `.kiln` file can say so, which spares the compiler nearly half of the runtime.
    """
    objects = []
    for number, text in enumerate(sources):
        (folder / f"source{number}.c").write_text(text)
        objects.append(folder / f"source{number}.o")
        zig.compile_c(Path(f"source{number}.c"), objects[-1], architecture, folder, [CORE])
    parts = {folder / f"{path.parent.name}_{path.stem}.o": path for path in runtime_sources(opens_files)}
    with ThreadPoolExecutor() as pool:
        for path, data in zip(parts, pool.map(_compiled, parts.values(), repeat(architecture)), strict=True):
            path.write_bytes(data)
    # From an archive, the linker takes only the files that are needed.
    zig.archive(folder / "runtime.a", list(parts))
    zig.join_objects(output, [*objects, folder / "runtime.a"], exported)
    elf.localize(output, exported)


@cache
def _compiled(source: Path, architecture: str) -> bytes:
    with TemporaryDirectory(prefix="tensorkiln-") as name:
        zig.compile_c(source, Path(name, "part.o"), architecture, Path(name), [CORE])
        return Path(name, "part.o").read_bytes()
