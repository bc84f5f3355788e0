"""Objects to a shared library, with the lld that the `ziglang` wheel carries."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from tensorkiln.base.errors import CompileError
from tensorkiln.toolchain import zig

# The library may have no undefined symbol, so that it loads anywhere.
_FLAGS = ("-shared", "--no-undefined", "-z", "noexecstack", "--threads=1", "--discard-locals")


def link_library(objects: Iterable[bytes], aliases: Mapping[str, str] | None = None) -> bytes:
    """A use of one of `aliases` means the symbol that it stands for."""
    words = [f"--defsym={alias}={symbol}" for alias, symbol in (aliases or {}).items()]
    command = [str(zig.executable()), "ld.lld", *_FLAGS, "-o", "library.so", "@words"]
    try:
        # A TemporaryDirectory would also be removed when a forked child exits.
        folder = Path(tempfile.mkdtemp(prefix="tensorkiln-"))
        try:
            for number, code in enumerate(objects):
                words.append(f"{number}.o")
                (folder / words[-1]).write_bytes(code)
            (folder / "words").write_text("\n".join(words))
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode:
                raise CompileError(f"linking failed: {done.stderr.strip()}")
            return (folder / "library.so").read_bytes()
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise CompileError(f"cannot run the linker: {error}") from error
