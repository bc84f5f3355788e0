"""Files, changes in place, indices out of range, and what the compiler needs and keeps."""

import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.export import export

import tensorkiln as tk
from tensorkiln.cli import main
from tests.support.torch_programs import Function, assert_agrees, compile_module


def write_row(cache, row, at):
    return cache.index_copy_(0, at, row).sum(0)


def test_an_argument_that_is_changed_in_place_changes():
    executable = compile_module(Function(write_row), torch.zeros(4, 2), torch.ones(1, 2), torch.tensor([1]))
    assert len(executable.signature.results) == 1
    for cache in (torch.zeros(4, 2), np.zeros((4, 2), "f4"), torch.zeros(2, 4).T):
        for at in (3, 1):
            (total,) = executable(cache, torch.full((1, 2), float(at)), torch.tensor([at]))
        assert (cache[:, 1].tolist(), total.tolist()) == ([0, 1, 0, 3], [4, 4])
    with pytest.raises(tk.ArgumentError, match="changed in place"):
        executable(np.broadcast_to(np.float32(0), (4, 2)), torch.ones(1, 2), torch.tensor([1]))


def test_a_changed_argument_may_be_made_state():
    program = export(Function(write_row), (torch.zeros(4, 2), torch.ones(1, 2), torch.tensor([1])))
    session = tk.compile(program, state=["arguments_0"]).session()
    assert [session(torch.ones(1, 2), torch.tensor([at]))[0][0] for at in (0, 2, 0)] == [1, 2, 2]


def test_a_change_shows_through_every_view():
    def aliased(x):
        y = x + 1
        row, turned, same = y[0], y.T, y.contiguous()
        y.mul_(2)
        turned[1].zero_()
        z = (x * 3).relu_().unsqueeze_(0)
        with torch.no_grad():
            same += z[0]
        return row, turned + 0, z

    assert_agrees(compile_module(Function(aliased), torch.ones(2, 3)), aliased, torch.randn(2, 3))


def test_autocast_rounds_what_eager_rounds():
    def mixed(x):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ torch.eye(3)).float() - x

    x = torch.randn(3, 3)
    np.testing.assert_array_equal(compile_module(Function(mixed), x)(x)[0], mixed(x))


def test_the_commands_take_a_pt2_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = torch.zeros(2, 2), torch.ones(1, 2), torch.tensor([1])
    np.savez("in.npz", *arguments)
    torch.export.save(export(Function(write_row), arguments), "m.pt2")
    for command in ("compile m.pt2 --check-indices", "run m.kiln in.npz -o out.npz"):
        assert CliRunner().invoke(main, command).exit_code == 0
    saved = np.load("out.npz")
    assert (saved["arr_0"].tolist(), saved["arguments_0"].tolist()) == ([1, 1], [[0, 0], [1, 1]])


def test_a_damaged_file_gets_one_message(capfd):
    torch.export.save(export(nn.Linear(2, 2), (torch.ones(2),)), file := io.BytesIO())
    data = file.getvalue()
    with pytest.raises(tk.CompileError, match=r"no whole \.pt2 file"):
        tk.compile(data[: len(data) // 2])
    with pytest.raises(tk.CompileError, match="<bytes> is damaged"):
        tk.compile(data.replace(b"graph_module", b"graph_mangle"))
    assert capfd.readouterr().err == ""


def test_jax_is_not_needed():
    script = """if True:
        import sys
        sys.modules["jax"] = None
        import tensorkiln as tk, torch
        program = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
        print(tk.compile(program, cache=False)(-torch.ones(2))[0], "jaxlib" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[0. 0.] False\n"


def test_the_cache_tells_programs_apart_and_training_on_changes_no_file(tmp_path):
    model, x = nn.Linear(2, 2), torch.ones(2)
    first, before = tk.compile(export(model, (x,)), cache=tmp_path), model(x).detach()
    phases = []
    tk.compile(export(model, (x,)), cache=tmp_path, progress=lambda phase, *_: phases.append(phase))
    assert phases == ["reading"]
    model.bias.data += 1
    np.testing.assert_allclose(first(x)[0], before, atol=1e-6)
    np.testing.assert_allclose(tk.compile(export(model, (x,)), cache=tmp_path)(x)[0], before + 1, atol=1e-6)
    for number in (2, 2.0, 2.5):
        program = export(Function(lambda x, number=number: x.long() * number), (x,))
        assert repr(tk.compile(program, cache=tmp_path)(x)[0].tolist()) == repr([number] * 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: nn.functional.embedding(at, x),
        lambda x, at: x[at],
        lambda x, at: x.gather(0, at[:, None]),
        lambda x, at: x.index_add(0, at, x[:2]),
        lambda x, at: x.index_put([at], x[0]),
    ],
)
def test_an_index_out_of_range_can_be_an_error(function):
    x, good, bad = torch.randn(5, 3), torch.tensor([4, 0]), torch.tensor([1, 99999])
    program = export(Function(function), (x, good))
    assert np.isfinite(tk.compile(program)(x, bad)[0]).all()
    executable = tk.load(tk.compile(program, check_indices=True).to_bytes())
    with pytest.raises(tk.Error, match="the index 99999 is out of range for a size of 5"):
        executable(x, bad)
    assert_agrees(executable, function, x, good)
