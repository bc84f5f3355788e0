"""Whatever happens to the directory, compiles succeed and are right."""

import builtins
import errno
import os
import pwd
import stat
import warnings

import pytest

import tensorkiln as tk
from tensorkiln.cache import disk, upkeep, warning
from tests.support.caching import check, counts, files, forget, program, python

OPS = ("abs", "negate")


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(warning, "_warned", {})
    forget()


def warnings_of_two_compiles(cache):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(tk.compile(program(*OPS), cache=cache), *OPS)
        again = tk.compile(program(*OPS, "floor"), cache=cache)
    check(again, *OPS, "floor")
    assert counts(again) == (1, 2)  # From memory, if from nowhere else.
    return [str(each.message) for each in caught]


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 4]) + data[middle + 1 :]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damage", [flip, lambda data: data[: len(data) // 2], lambda data: b""])
def test_a_cache_with_every_file_damaged_heals(tmp_path, damage):
    expected = tk.compile(program(*OPS), cache=tmp_path).to_bytes()
    sound = {path: path.read_bytes() for path in files(tmp_path, "*-*.*")}
    for path in files(tmp_path):
        path.write_bytes(damage(path.read_bytes()))
    forget()
    healed = tk.compile(program(*OPS), cache=tmp_path, explain_misses=True)
    assert [miss.reason for miss in healed.report.misses] == ["its entry was damaged"] * 2
    assert healed.to_bytes() == expected
    assert {path: path.read_bytes() for path in files(tmp_path, "*-*.*")} == sound
    forget()
    assert counts(tk.compile(program(*OPS), cache=tmp_path)) == (0, 2)


def test_memory_repairs_the_disk(tmp_path):
    tk.compile(program(*OPS), cache=tmp_path)
    first, second = files(tmp_path, "*.kernel")
    sound = first.read_bytes(), second.read_bytes()
    first.write_bytes(flip(sound[0]))
    second.unlink()
    assert counts(tk.compile(program(*OPS, "floor"), cache=tmp_path)) == (1, 2)
    assert (first.read_bytes(), second.read_bytes()) == sound


def test_swapped_entries_and_a_pipe_are_misses(tmp_path):
    tk.compile(program(*OPS), cache=tmp_path)
    first, second = files(tmp_path, "*.kernel")
    second.replace(first)
    os.mkfifo(second)
    files(tmp_path, "*.program")[0].unlink()
    forget()
    again = tk.compile(program(*OPS), cache=tmp_path)
    check(again, *OPS)
    assert counts(again) == (2, 0)
    assert upkeep.verify(disk.Disk(str(tmp_path))) == (4, [])


def test_a_missing_directory_is_made(tmp_path):
    assert warnings_of_two_compiles(tmp_path / "a" / "b") == []
    assert files(tmp_path / "a" / "b", "*.kernel")


def test_a_file_in_the_way(tmp_path):
    (tmp_path / "file").write_text("mine")
    (message,) = warnings_of_two_compiles(tmp_path / "file")
    assert str(tmp_path / "file") in message
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES, errno.EDQUOT])
def test_a_directory_that_takes_no_writes(tmp_path, monkeypatch, code):
    def open_(path, mode):
        file = builtins.open(path, mode)  # noqa: SIM115
        if mode != "rb":
            file.close()
            failing(code)()
        return file

    tk.compile(program("abs"), cache=tmp_path)
    before = files(tmp_path)
    forget()
    monkeypatch.setattr(disk, "open", open_, raising=False)
    monkeypatch.setattr(os, "utime", failing(code))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert counts(tk.compile(program("abs"), cache=tmp_path)) == (0, 1)
    assert not caught
    (message,) = warnings_of_two_compiles(tmp_path)
    assert os.strerror(code) in message
    assert files(tmp_path) == before


@pytest.mark.parametrize("call", ["open", "replace", "scandir", "mkdir"])
def test_errors_of_a_network_file_system(tmp_path, monkeypatch, call):
    real = getattr(os, call)

    def flaky(path, *arguments, **options):
        function = failing(errno.ESTALE) if str(path).startswith(str(tmp_path)) else real
        return function(path, *arguments, **options)

    monkeypatch.setattr(os, call, flaky)
    assert len(warnings_of_two_compiles(tmp_path)) == 1


@pytest.mark.filterwarnings("error")
def test_warnings_made_errors_do_not_fail_the_compile(tmp_path, capsys):
    (tmp_path / "file").touch()
    check(tk.compile(program(*OPS), cache=tmp_path / "file"), *OPS)
    assert capsys.readouterr().err.count("does not work") == 1


def test_no_home_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "XDG_CACHE_HOME", "TENSORKILN_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    (message,) = warnings_of_two_compiles(True)
    assert "no home directory" in message
    assert not list(tmp_path.iterdir())


@pytest.fixture
def default(tmp_path, monkeypatch):
    monkeypatch.delenv("TENSORKILN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "tensorkiln"


def test_the_default_directory_is_private(default):
    for _ in range(2):
        tk.compile(program("abs"))
        assert stat.S_IMODE(default.stat().st_mode) == 0o700
        default.chmod(0o777)


def test_a_default_directory_of_another_user_is_not_trusted(default, monkeypatch):
    tk.compile(program("floor", "floor", "floor"))
    before = files(default)
    forget()
    monkeypatch.setattr(os, "geteuid", lambda: default.stat().st_uid + 1)
    (message,) = warnings_of_two_compiles(True)
    assert "belongs to another user" in message
    assert files(default) == before


RACE = """
import builtins, os, random, signal, sys, traceback, warnings
import tensorkiln as tk
from tensorkiln.cache import disk, upkeep
from tests.support.caching import check, forget, program

warnings.simplefilter("error", RuntimeWarning)
directory = sys.argv[1]
cases = [("abs", "negate"), ("abs", "floor"), ("ceil", "negate"), ("ceil", "floor", "sign")]
expected = {ops: tk.compile(program(*ops), cache=False).to_bytes() for ops in cases}

def die_in_write(writes):
    def open_(path, mode):
        nonlocal writes
        file = builtins.open(path, mode)
        writes -= mode == "xb"
        if mode == "xb" and writes < 0:
            os.write(file.fileno(), b"TKCACHE1 and no more")
            os.kill(os.getpid(), signal.SIGKILL)
        return file
    disk.open = open_

def race(number):
    if number % 4 == 0:
        die_in_write(number // 4)
        cases.append(("sign",) * (4 + number // 4))  # Nobody else writes this one.
    if number % 4 == 1:
        os.environ["TENSORKILN_CACHE_MAX_ENTRIES"] = "8"
    for ops in random.Random(number).sample(cases, len(cases)):
        forget()
        executable = tk.compile(program(*ops), cache=directory)
        check(executable, *ops)
        assert ops not in expected or executable.to_bytes() == expected[ops]
        if number == 2:
            upkeep.clear(disk.Disk(directory))

gate, opener = os.pipe()
children = []
for number in range(16):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        try:
            os.close(opener)
            os.read(gate, 1)
            race(number)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    children.append(child)
os.close(opener)
print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children))
assert upkeep.verify(disk.Disk(directory))[1] == []
for ops in cases:
    assert tk.compile(program(*ops), cache=directory).to_bytes() == expected[ops]
"""


@pytest.mark.slow
def test_sixteen_racing_processes_with_some_killed_in_mid_write(tmp_path):
    assert python(RACE, tmp_path, TENSORKILN_COMPILE_JOBS="1").split() == ["-9", "0", "0", "0"] * 4
