import json
import os
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from tensorkiln.cli import main
from tests.support.caching import SECRET, files, forget, program


def command(*arguments, fails=None):
    forget()
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert (result.exit_code != 0) == (fails is not None), result.output
    assert (fails or "") in result.output
    assert "internal error" not in result.output
    return result.output


def stats(*arguments):
    return json.loads(command("cache", "stats", "--json", *arguments))


@pytest.fixture(autouse=True)
def warm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", "cache")
    Path("m.mlir").write_text(program("abs", "negate"))
    Path("edited.mlir").write_text(program("abs", "floor"))
    assert "2 kernels, 2 compiled, 0 cache hits" in command("compile", "m.mlir")


def test_stats():
    facts = stats()
    assert (facts["kernels"], facts["programs"], facts["directory"]) == (2, 1, os.path.abspath("cache"))
    assert facts["bytes"] == sum(path.stat().st_size for path in files("cache", "*-*.*"))
    assert "kernels    2 entries" in command("cache", "stats")


def test_looking_at_a_missing_cache_makes_nothing():
    for name in ("stats", "prune", "verify", "clear"):
        assert "0 entries" in command("cache", name, "--cache-dir", "absent")
    assert not Path("absent").exists()
    command("cache", "stats", "--cache-dir", "m.mlir", fails="cannot use the cache: Not a directory")
    command("cache", "clear", "--cache-dir", "", fails="'--cache-dir': it is empty")


def test_prune():
    os.utime(files("cache", "*.kernel")[0], (0, 0))
    assert command("cache", "prune").startswith("removed 0 entries")
    assert command("cache", "prune", "--unused-days", "30").startswith("removed 1 entry")
    assert "kept 2 entries" in command("cache", "prune", "--max-entries", "2")
    command("cache", "prune", "--max-size", "lots", fails="--max-size must be a size")
    assert "kept 0 entries" in command("cache", "prune", "--max-size", "1")


def test_verify_removes_the_damaged():
    victim = files("cache", "*.kernel")[0]
    victim.write_bytes(victim.read_bytes()[:-1])
    assert command("cache", "verify") == f"damaged: {victim.name}\n3 entries sound, 1 damaged and removed\n"
    assert command("cache", "verify") == "3 entries sound\n"


@pytest.mark.parametrize("arguments", [["clear"], ["prune", "--max-entries", "0"], ["verify"]])
def test_only_our_own_files_are_removed(arguments):
    entry = files("cache", "*.kernel")[0]
    Path("elsewhere").mkdir()
    shard = next(name for name in (f"{n:02x}" for n in range(256)) if not (entry.parents[1] / name).exists())
    (entry.parents[1] / shard).symlink_to(Path("elsewhere").resolve())
    others = [Path("cache/notes"), Path("cache", entry.name), Path("elsewhere", entry.name)]
    others += [entry.with_name("notes.kernel"), entry.with_name("notes.tmp"), entry.parents[1] / "notes"]
    for path in others:
        path.write_text("mine")
    command("cache", *arguments)
    assert all(path.read_text() == "mine" for path in others)
    assert stats()["entries"] == (4 if arguments == ["verify"] else 0)


def test_a_pack_carries_a_warm_cache():
    assert command("cache", "pack", "warm.pack") == "warm.pack: 4 entries\n"
    assert command("cache", "unpack", "warm.pack", "--cache-dir", "image") == "added 4 entries\n"
    command("compile", "m.mlir", "-o", "again.kiln", "--cache-dir", "image", "--fail-on-miss")
    assert Path("again.kiln").read_bytes() == Path("m.kiln").read_bytes()
    assert "1 compiled, 1 cache hit" in command("compile", "edited.mlir", "--cache-dir", "image")
    command("cache", "pack", "warm.pack", "--cache-dir", "absent", fails="nothing to pack")
    assert zipfile.is_zipfile("warm.pack")


def test_unpacking_obeys_the_limits(monkeypatch):
    command("cache", "pack", "warm.pack")
    monkeypatch.setenv("TENSORKILN_CACHE_MAX_ENTRIES", "2")
    assert "pushed out 2" in command("cache", "unpack", "warm.pack", "--cache-dir", "image")


def test_bad_packs():
    command("cache", "pack", "warm.pack")
    data = Path("warm.pack").read_bytes()
    Path("cut.pack").write_bytes(data[: len(data) // 2])
    Path("flipped.pack").write_bytes(data[:200] + bytes([data[200] ^ 1]) + data[201:])
    with zipfile.ZipFile("warm.pack", "a") as archive:
        archive.writestr("../../../escaped", files("cache", "*.kernel")[0].read_bytes())
    failures = {"absent": "cannot read", "m.kiln": "is not a file that", "cut.pack": "is truncated"}
    for name, message in failures.items():
        command("cache", "unpack", name, "--cache-dir", "image", fails=message)
    for name, sound in (("flipped.pack", 3), ("warm.pack", 4)):
        command("cache", "unpack", name, "--cache-dir", "image", fails="left out 1 entry")
        assert stats("--cache-dir", "image")["entries"] == sound
    assert not files(".", "escaped")


def test_flags_about_misses():
    command("compile", "edited.mlir", "--fail-on-miss", fails="lacks 1 of 2 kernels")
    assert not Path("edited.kiln").exists()
    assert command("compile", "edited.mlir", "--explain-misses").count("missed map_") == 1
    command("compile", "m.mlir", "--no-cache", "--fail-on-miss", fails="with the cache off")


def test_flags_of_the_remote_cache(monkeypatch):
    command("compile", "m.mlir", "--remote-cache", "shared", fails="TENSORKILN_REMOTE_CACHE_KEY")
    monkeypatch.setenv("TENSORKILN_REMOTE_CACHE_KEY", SECRET)
    command("compile", "m.mlir", "--remote-cache", "shared")
    before = files("shared")
    flags = ["--cache-dir", "other", "--remote-cache", "shared", "--remote-read-only"]
    assert "1 compiled, 1 cache hit" in command("compile", "edited.mlir", *flags)
    assert files("shared") == before
