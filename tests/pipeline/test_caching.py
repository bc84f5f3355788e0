"""What is compiled again, and what is not."""

import shutil
from dataclasses import fields, replace
from importlib import metadata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.base.options import Options
from tensorkiln.base.targets import CPU_TARGETS
from tensorkiln.cache import layers
from tensorkiln.ir.scalar import Expr, rewrite, walk
from tensorkiln.pipeline import backends, building, caching, keys
from tensorkiln.pipeline.jobs import Job
from tensorkiln.toolchain import linker, llvm
from tensorkiln.toolchain.versions import package_version
from tests.support.caching import check, counts, files, forget, program, python, with_weights
from tests.support.jax_programs import normal

OPS = ("abs", "negate")


def network(layers, activation=jnp.tanh):
    def forward(x, weights):
        for first, second in weights:
            x = jax.nn.softmax(activation(x @ first) @ second + x)
        return x, jnp.argmax(x, 0), jnp.sort(x, 1)

    return jax.jit(forward).lower(normal((9, 24)), [(normal((24, 40)), normal((40, 24)))] * layers)


def reasons(source, cache, **options):
    report = tk.compile(source, cache=cache, explain_misses=True, **options).report
    assert len(report.misses) == report.compiled
    return [miss.reason for miss in report.misses]


def test_equal_layers_cost_one_and_an_edit_costs_little(tmp_path):
    assert tk.compile(network(2), cache=tmp_path).report.compiled < 8
    forget()
    assert tk.compile(network(12), cache=tmp_path).report.compiled == 0
    assert tk.compile(network(12, jax.nn.silu), cache=tmp_path).report.compiled == 1


@pytest.mark.slow
def test_a_file_is_the_same_however_it_was_built(tmp_path, monkeypatch):
    source, cache = tmp_path / "network.mlir", tmp_path / "cache"
    source.write_text(network(2).as_text())
    targets = ["x86-64-v3", "aarch64"]
    monkeypatch.setenv("TENSORKILN_COMPILE_JOBS", "1")
    built = {"uncached": tk.compile(source, targets, cache=False)}
    built["cold"] = tk.compile(source, targets, cache=cache)
    built["from memory"] = tk.compile(source, targets, cache=cache)
    forget()
    built["from disk"] = tk.compile(source, targets, cache=cache)
    built["from kernels"] = tk.compile(source.read_text() + "// A remark\n", targets, cache=cache)
    expected = built["uncached"].to_bytes()
    assert {way: each.to_bytes() == expected for way, each in built.items()} == dict.fromkeys(built, True)
    assert [each.report.compiled > 0 for each in built.values()] == [True, True, False, False, False]

    script = """
        import sys, tensorkiln as tk
        tk.compile(sys.argv[1], "aarch64,x86-64-v3", cache=sys.argv[2]).save(sys.argv[3])
    """
    for seed in "12":
        python(script, source, tmp_path / seed, tmp_path / "seeded.kiln", PYTHONHASHSEED=seed)
        assert (tmp_path / "seeded.kiln").read_bytes() == expected
        kernels = [path.name for path in files(tmp_path / seed, "*.kernel")]
        assert kernels == [path.name for path in files(cache, "*.kernel")]


def test_how_a_program_shares_equal_values_does_not_reach_the_code(monkeypatch):
    seen = []
    monkeypatch.setattr(Job, "run", lambda job, run=Job.run: seen.append(job) or run(job))
    tk.compile(jax.jit(lambda x: jnp.sin(x) * jnp.sin(x)).lower(normal((64,))), cache=False)
    (job,) = seen
    (stage,) = job.kernel.stages
    (store,) = stage.stores
    sine = store.value.operands[0]
    twin = rewrite([sine], lambda node: Expr(node.op, node.dtype, node.operands))[sine]
    unshared = replace(stage, stores=(store._replace(value=sine * twin),))
    other = replace(job, kernel=replace(job.kernel, stages=(unshared,)))
    assert len(walk(unshared.expressions())) > len(walk(stage.expressions()))
    assert other.kernel.text == job.kernel.text
    assert other.run() == job.run()


def test_a_cached_gpu_kernel_keeps_its_launch(tmp_path):
    cold = tk.compile(program(*OPS), "gfx942", cache=tmp_path)
    forget()
    warm = tk.compile(program(*OPS) + "// A remark\n", "gfx942", cache=tmp_path)
    assert counts(warm) == (0, 2)
    assert warm.to_bytes() == cold.to_bytes()


def test_an_unchanged_program_loads_no_compiler(tmp_path):
    tk.compile(program(*OPS), cache=tmp_path)
    script = """
        import sys, tensorkiln as tk
        from tests.support.caching import check
        executable = tk.compile(sys.argv[1], cache=sys.argv[2])
        check(executable, "abs", "negate")
        report = executable.report
        print(report.kernels, report.compiled, report.cache_hits)
        print(*{"jaxlib", "llvmlite", "tensorkiln.ir", "obstore"} & set(sys.modules))
    """
    assert python(script, program(*OPS), tmp_path) == "2 0 2"


def test_names_locations_and_weights_are_in_no_key(tmp_path, monkeypatch):
    x, old, new = (normal((300,), seed=seed) for seed in range(3))
    tk.compile(with_weights(old), cache=tmp_path)
    renamed = with_weights(new).replace("%y", "%sum").replace("\n      return", ' loc("a.py":1:2)\n return')
    monkeypatch.setattr(llvm, "compile_object", lambda *_: pytest.fail("compiled the host program again"))
    monkeypatch.setattr(linker, "link_library", lambda *_: pytest.fail("linked again"))
    retrained = tk.compile(renamed, cache=tmp_path)
    assert counts(retrained) == (0, 1)
    np.testing.assert_array_equal(retrained(x)[0], x + new)


def test_another_entry_is_another_program(tmp_path):
    source = program("abs") + program("negate").replace("@main", "@other")
    check(tk.compile(source, cache=tmp_path), "abs")
    check(tk.compile(source, entry="other", cache=tmp_path), "negate")


def test_adding_a_target_compiles_only_that_target(tmp_path):
    tk.compile(program(*OPS), ["x86-64-v2"], cache=tmp_path)
    report = tk.compile(program(*OPS), ["x86-64-v2", "aarch64"], cache=tmp_path, explain_misses=True).report
    assert (report.kernels, report.compiled, report.cache_hits) == (2, 2, 2)
    expected = ("aarch64", "it is cached for x86-64-v2, but not for this target")
    assert [(miss.target, miss.reason) for miss in report.misses] == [expected] * 2


def test_each_part_of_the_key_causes_a_miss_and_is_named(tmp_path, monkeypatch):
    source = program("abs")
    assert "no kernel like it" in reasons(source, tmp_path)[0]
    assert reasons(source, tmp_path) == []
    assert reasons(source, tmp_path, ftz=True) == ["it is cached, but with ftz False rather than True"]
    assert "sizes or constants are new" in reasons(program("abs", size=9), tmp_path)[0]
    monkeypatch.setattr(
        backends, "package_version", lambda name: "99" if "llvm" in name else package_version(name)
    )
    assert "rather than 99" in reasons(source, tmp_path)[0]
    monkeypatch.setattr(keys, "compiler_digest", lambda: "another")
    assert reasons(source, tmp_path) == ["it is cached, but by another version of tensorkiln"]


def test_the_key_has_every_option_and_the_features():
    target = CPU_TARGETS["x86-64-v3"]
    context = keys.context(target, Options())
    assert {option.name for option in fields(Options)} <= set(context)
    assert keys.context(replace(target, features=target.features[1:]), Options()) != context


def test_tool_versions_are_the_installed_ones():
    for name in ("jaxlib", "llvmlite", "ml_dtypes", "numpy", "ziglang"):
        assert package_version(name) == metadata.version(name)


def test_our_source_counts_by_content_and_not_by_place(tmp_path):
    package = Path(tk.__file__).parent
    for name in ("moved", "edited"):
        shutil.copytree(package, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    with (tmp_path / "edited" / "codegen" / "math" / "floats.py").open("a") as file:
        file.write("\n")
    here, moved, edited = (
        keys.compiler_digest.__wrapped__(str(path))
        for path in (package, tmp_path / "moved", tmp_path / "edited")
    )
    assert here == moved != edited


def test_with_the_cache_off_no_layer_is_touched(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TENSORKILN_FAIL_ON_MISS", "1")
    tk.compile(program("abs"), fail_on_miss=False)
    before = {path: path.stat().st_mtime_ns for path in files(tmp_path)}
    monkeypatch.setattr(layers, "MEMORY", None)
    assert reasons(program(*OPS), False) == ["the cache is off"] * 2
    assert {path: path.stat().st_mtime_ns for path in files(tmp_path)} == before


def test_failing_on_a_miss(tmp_path, monkeypatch):
    tk.compile(program(*OPS), cache=tmp_path)
    monkeypatch.setenv("TENSORKILN_FAIL_ON_MISS", "1")
    check(tk.compile(program("abs"), cache=tmp_path), "abs")
    with pytest.raises(tk.CompileError, match=r"lacks 1 of 2 kernels\n  map_\w+ for .*: the cache has no"):
        tk.compile(program("abs", "floor"), cache=tmp_path)
    assert len(files(tmp_path, "*.kernel")) == 2


def test_jit_uses_the_cache_and_can_explain_its_misses(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TENSORKILN_EXPLAIN_MISSES", "1")
    for expected in (1, 0):
        tk.jit(lambda x: x * 3, cache=tmp_path)(normal((4,)))
        assert capsys.readouterr().err.count("tensorkiln: missed map_") == expected


def test_large_weights_are_kept_only_when_they_come_again(tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "LARGE_BYTES", 30_000)
    monkeypatch.setattr(layers, "LARGE_BYTES", 30_000)
    x, weights = normal((10_000,)), normal((10_000,), seed=1)
    for kept in (0, 1, 1):
        forget()
        np.testing.assert_array_equal(tk.compile(with_weights(weights), cache=tmp_path)(x)[0], x + weights)
        assert len(files(tmp_path, "*.program")) == kept
    with monkeypatch.context() as patch:
        patch.setattr(building, "build", lambda *_: pytest.fail("built again"))
        tk.compile(with_weights(weights), cache=tmp_path)
    for position in range(5000, 5003):  # Too small a change for the sample to see.
        weights[position] += 1
        np.testing.assert_array_equal(tk.compile(with_weights(weights), cache=tmp_path)(x)[0], x + weights)
    before = files(tmp_path, "*.program")
    monkeypatch.setenv("TENSORKILN_CACHE_MAX_SIZE", "310kB")
    for _ in range(2):
        assert counts(tk.compile(with_weights(-weights), cache=tmp_path)) == (0, 1)
    assert files(tmp_path, "*.program") == before


def test_an_interrupted_compile_keeps_what_it_finished(tmp_path):
    phases = []

    def interrupt(phase, done, total):
        phases.append(phase)
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tk.compile(program(*OPS), cache=tmp_path, progress=interrupt)
    assert phases == ["reading", "translating", "optimising", "compiling kernels"]
    assert counts(tk.compile(program(*OPS), cache=tmp_path)) == (1, 1)


def test_a_cached_program_is_still_dumped(tmp_path):
    tk.compile(program("abs"), cache=tmp_path / "cache")
    assert counts(tk.compile(program("abs"), cache=tmp_path / "cache", dump_dir=tmp_path / "dump")) == (0, 1)
    assert len(files(tmp_path / "dump", "*.s")) == 2


@pytest.mark.parametrize("cache", ["", 5, "s3://bucket/cache"])
def test_a_bad_cache_argument(cache):
    with pytest.raises(tk.CompileError, match="cache must be"):
        tk.compile(program("abs"), cache=cache)
