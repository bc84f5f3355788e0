"""Traces and compiles a JAX function for one signature."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from tensorkiln.base.errors import ArgumentError, CompileError
from tensorkiln.frontend.reading import jax_internals
from tensorkiln.pipeline import compile
from tensorkiln.pipeline.hosted import HostedExecutable
from tensorkiln.tracing.leaves import Convert, read_input, read_output


class Specialised(NamedTuple):
    run: Callable[[list[Any]], Any]  # From the arguments' leaves, which it may change, to the results' tree.
    executable: HostedExecutable


def specialise(
    function: Callable[[list[Any]], Any],
    name: str,
    leaves: Sequence[Any],
    shapes: Sequence[Any],
    donated: Sequence[int],
    as_jax: bool,
    options: Mapping[str, Any],
) -> Specialised | None:
    """`function` takes leaves, and `shapes` has any that vary. None if it closes over a transformation's
    tracers.

    A ref is an argument, and a further result after the function's own. Those that it closes over come last.
    """
    inputs = [read_input(leaf, name) for leaf in leaves]
    finishes: list[Convert | None] = []
    trees: list[Any] = []

    def plain(results: Sequence[Any], refs: Sequence[Any]) -> list[Any]:
        pairs = [read_output(x, as_jax) for x in (*results, *map(jax.freeze, refs))]
        finishes.extend(finish for _, finish in pairs)
        return [array for array, _ in pairs]

    def flat(*arrays: Any) -> list[Any]:
        values = [x.wrap(array) if x.wrap else array for array, x in zip(arrays, inputs, strict=False)]
        results, tree = jax.tree_util.tree_flatten(function(values))
        trees[:], finishes[:] = [tree], []
        return plain(results, [value for value, x in zip(values, inputs, strict=False) if x.is_ref])

    flat.__name__ = flat.__qualname__ = name.rpartition(".")[2]
    staged: Callable[..., Any] = flat
    traced, held = (
        jax.jit(flat, keep_unused=True).trace(*(x.spec for x in inputs)) if not shapes else None,
        [],
    )
    if traced is not None and _closes_over_changing(traced, len(inputs)):
        closed = jax.make_jaxpr(flat)(*(x.spec for x in inputs))
        if any(isinstance(x, jax.core.Tracer) for x in closed.consts):
            return None
        held = [x for x in closed.consts if isinstance(x, jax.Ref)]
        inputs += [read_input(x, name) for x in held]

        def staged(*arrays: Any) -> list[Any]:
            pairs = zip(inputs[len(leaves) :], arrays[len(leaves) :], strict=True)
            refs = {id(ref): x.wrap(array) for ref, (x, array) in zip(held, pairs, strict=True) if x.wrap}
            constants = [refs.get(id(x), x) for x in closed.consts]
            return [
                *jax.core.eval_jaxpr(closed.jaxpr, constants, *arrays[: len(leaves)]),
                *plain((), [*refs.values()]),
            ]

        traced = jax.jit(staged, keep_unused=True).trace(*(x.spec for x in inputs))
    if traced is None:
        exported = _export(jax.jit(staged, keep_unused=True), [x.spec for x in inputs], shapes, name, options)
        if exported is None:
            return None
        executable = HostedExecutable(exported, (), **options)
    else:
        lowered = traced.lower(lowering_platforms=("cpu",))
        executable = HostedExecutable(lowered, jax_internals.callbacks_of(lowered), **options)

    before = [(position, x.prepare) for position, x in enumerate(inputs) if x.prepare]
    after = [(position, finish) for position, finish in enumerate(finishes) if finish]
    refs = [position for position, x in enumerate(inputs) if x.is_ref]
    unflatten, count = trees[0].unflatten, trees[0].num_leaves
    is_bare = not after and len(executable.signature.results) == count  # One more stands for its effects.

    def run(values: list[Any]) -> Any:
        for position, prepare in before:
            values[position] = prepare(values[position])
        results = executable(*values, donate=donated) if donated else executable(*values)
        if is_bare:
            return unflatten(results)
        results = list(results)
        for position, finish in after:
            results[position] = finish(results[position])
        values[:] = results[count:]
        return unflatten(results[:count])

    def run_with_refs(values: list[Any]) -> Any:
        values += held
        written = [values[position] for position in refs]
        if len(set(map(id, written))) < len(written):
            raise ArgumentError(f"{name} got one ref twice, or one that it also closes over")
        results = run(values)
        for ref, value in zip(written, values, strict=False):
            ref[...] = value
        return results

    return Specialised(run_with_refs if refs else run, executable)


def _closes_over_changing(traced: Any, arguments: int) -> bool:
    """Over tracers or refs."""
    return len(traced.jaxpr.in_avals) > arguments or any(isinstance(x, jax.Ref) for x in traced.jaxpr.consts)


def _export(
    jitted: Any, fixed: Sequence[Any], shapes: Sequence[Any], name: str, options: Mapping[str, Any]
) -> Any:
    specs = [
        x
        if shape is None
        else x.update(shape=(*shape, *x.shape[len(shape) :]))  # A key's data has more axes.
        for x, shape in zip(fixed, shapes, strict=True)
    ]
    if _closes_over_changing(jitted.trace(*specs), len(specs)):
        return None
    anything = [jax.export.DisabledSafetyCheck.custom_call("ALL")]  # We say what we cannot compile.
    try:
        return jax.export.export(jitted, platforms=["cpu"], disabled_checks=anything)(*specs)
    except RuntimeError as error:
        # An export fails obscurely on a callback. With fixed sizes, it is refused by name and line.
        try:
            compile(jitted.trace(*fixed).lower(lowering_platforms=("cpu",)), **options)
        except CompileError as refusal:
            raise CompileError(f"with varying axes, {name} has the limits of a file: {refusal}") from None
        raise CompileError(f"JAX cannot lower {name} with varying axes: {error}") from error
    except Exception as error:  # JAX's errors about symbols have no public base.
        raise ArgumentError(f"symbolic_shapes does not fit {name}: {error}") from error
