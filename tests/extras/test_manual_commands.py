"""The manual's shell examples run."""

import jax
import numpy as np
import pytest

from tests.support.manual import PAGES, ROOT, blocks, run

SELF_CONTAINED = {
    page.stem: block for page in PAGES for block in blocks(page, "sh") if block.startswith("cat >")
}


@pytest.mark.parametrize("page", ["c-deployment", "kernel-generator"])
def test_an_example_that_writes_its_own_files(page, tmp_path):
    run(["bash", "-euc", SELF_CONTAINED[page]], tmp_path)


def test_the_readmes_commands(tmp_path):
    x = np.arange(4, dtype=np.float32)
    (tmp_path / "model.mlir").write_text(jax.jit(lambda x: x * x).lower(x).as_text())
    np.savez(tmp_path / "inputs.npz", x)
    run(["bash", "-euc", blocks(ROOT / "README.md", "sh")[-1]], tmp_path)
    assert np.load(tmp_path / "results.npz")["arr_0"].tolist() == [0, 1, 4, 9]
