"""The manual's shell examples run."""

import sys

import numpy as np
import onnx.parser
import pytest

from tests.support.manual import PAGES, ROOT, blocks, run

README = ROOT / "README.md"
SELF_CONTAINED = {
    page.stem: block for page in PAGES for block in blocks(page, "sh") if block.startswith("cat >")
}


@pytest.mark.parametrize("page", ["c-deployment", "kernel-generator"])
def test_an_example_that_writes_its_own_files(page, tmp_path):
    run(["bash", "-euc", SELF_CONTAINED[page]], tmp_path)


def test_the_readmes_model_runs_from_the_shell_from_python_and_from_c(tmp_path):
    text = '<ir_version: 10, opset_import: ["": 17]> f (float[4] x) => (float[4] y) { y = Mul(x, x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", np.arange(4, dtype=np.float32))
    commands = (x for x in blocks(README, "sh") if x.startswith("tensorkiln"))
    run(["bash", "-euc", "".join(commands)], tmp_path)
    assert np.load(tmp_path / "results.npz")["arr_0"].tolist() == [0, 1, 4, 9]

    start = "import numpy, tensorkiln; x = numpy.arange(4, dtype='f4')"
    run([sys.executable, "-c", f"{start}\n{blocks(README, 'py')[-1]}assert y[3] == 9"], tmp_path)

    (call,) = blocks(README, "c")
    main = f"int main(void) {{ float x[] = {{0, 1, 2, 3}}, y[4] = {{0}}; {call} return y[3] != 9; }}"
    (tmp_path / "main.c").write_text(f'#include <stdio.h>\n#include "model.h"\n{main}')
    run(["bash", "-euc", "cc main.c -L. -lmodel -o main && LD_LIBRARY_PATH=. ./main"], tmp_path)
