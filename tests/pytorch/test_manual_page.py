import torch

import tensorkiln
from tests.support.manual import ROOT, blocks, run_python_blocks


def test_the_examples_run(tmp_path):
    run_python_blocks(ROOT / "docs" / "pytorch.md", tmp_path)


def test_the_readmes_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
    names = {"torch": torch, "tensorkiln": tensorkiln, "model": model, "x": x}
    exec(blocks(ROOT / "README.md", "py")[0], names)
    torch.testing.assert_close(names["fast"](x), model(x))
    torch.testing.assert_close(torch.from_numpy(tensorkiln.load("model.kiln")(x)[0]), model(x))
