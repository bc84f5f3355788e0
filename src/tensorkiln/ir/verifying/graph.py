"""Checks a Graph: its scopes, its signature, and each op's types and shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import assert_never

from tensorkiln.base.dtypes import DType
from tensorkiln.base.signature import ArraySpec
from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Node, Region, Type, Value
from tensorkiln.ir.index import Shape, bounds, total
from tensorkiln.ir.verifying.operations import (
    dtypes_of,
    real_type,
    verify_bits,
    verify_callee,
    verify_invocation,
    verify_opcode,
)
from tensorkiln.ir.verifying.rules import (
    Broken,
    may_be_at_most,
    may_be_empty,
    may_be_equal,
    may_be_inside,
    may_match,
    require,
)
from tensorkiln.ir.words import Words

_BOOL, _I32 = Type(DType.BOOL, ()), Type(DType.I32, ())


def verify_graph(graph: g.Graph) -> None:
    body, signature = graph.body, graph.signature
    try:
        _verify_region(body, set())
        if signature.arguments or signature.results:  # A version of a broadcasting program has neither.
            require(
                _are_declared(body.parameters, signature.arguments), "takes other than its signature says"
            )
            require(_are_declared(body.results, signature.results), "gives other than its signature says")
    except Broken as broken:
        raise broken.by("the graph") from None


def _are_declared(values: Sequence[Value], specs: Sequence[ArraySpec]) -> bool:
    def is_declared(x: Value, spec: ArraySpec) -> bool:
        if spec.shape is None:
            return x.dtype is real_type(spec.dtype)
        sizes = spec.shape + (2,) * spec.dtype.is_complex
        pairs = zip(sizes, x.shape, strict=True)
        return (x.dtype, x.rank) == (real_type(spec.dtype), len(sizes)) and all(
            fixed is None or may_be_equal(fixed, size) for fixed, size in pairs
        )

    return len(values) == len(specs) and all(map(is_declared, values, specs))


def _verify_region(region: Region, outer: set[Value]) -> None:
    require(outer.issuperset(region.captures), "captures a value that is not in scope")
    defined = {*region.captures, *region.parameters}
    for node in region.nodes:
        try:
            require(defined.issuperset(node.operands), "uses a value that is not in scope")
            for inner in node.regions:
                _verify_region(inner, defined)
            require(node.results, "has no result")
            for result in node.results:
                require(result.node is node and result not in defined, "shares a result with another node")
                require(not result.dtype.is_complex, "gives complex elements")
                for size in result.shape:
                    require(bounds(size)[1] >= 0, "gives a negative size")
                defined.add(result)
            verify_op(node)
        except Broken as broken:
            raise broken.by(_described(node)) from None
    require(defined.issuperset(region.results), "returns a value that is not in scope")


def _described(node: Node) -> str:
    name = type(node.op).__name__ if isinstance(node.op, g.Data) else node.op
    operands, results = (
        ", ".join(f"{x.dtype}{list(x.shape)}" for x in part) for part in (node.operands, node.results)
    )
    return f"{name} of ({operands}) -> ({results})"


def verify_op(node: Node) -> None:
    op, operands, result = node.op, node.operands, node.results[0]
    match op:
        case g.Elementwise(opcode):
            _verify_pointwise(node)
            verify_opcode(opcode, dtypes_of(operands), result.dtype, True)
        case g.Reshape():
            require(may_be_equal(_moved(node).size, result.size), "changes the number of elements")
        case g.Broadcast(axes):
            x = _moved(node)
            require(_are_axes(axes, result.rank) and list(axes) == sorted(axes), "needs ascending axes")
            require(may_match(x.shape, tuple(result.shape[axis] for axis in axes)), "resizes an axis")
        case g.Scalar(bits):
            _count(node, 0)
            require(not result.shape, "is not of rank 0")
            verify_bits(bits, result.dtype)
        case g.Transpose(order):
            x = _moved(node)
            require(sorted(order) == list(range(x.rank)), "needs a permutation of the axes")
            _gives(node, tuple(x.shape[axis] for axis in order))
        case g.Slice(starts, steps):
            x = _moved(node)
            require(len(starts) == len(steps) == x.rank == result.rank, "needs a start and a step per axis")
            if not may_be_empty(result.shape):
                for start, step, size, extent in zip(starts, steps, result.shape, x.shape, strict=True):
                    last = start + (size - 1) * step
                    require(may_be_inside(start, extent) and may_be_inside(last, extent), "reads outside")
        case g.Constant(array):
            _count(node, 0)
            require((array.dtype, array.shape) == (result.dtype.numpy, result.shape), "is unlike its array")
        case g.Prepared(value):
            _count(node, 0)
            require(value.type == result.type, "is unlike what the set-up gives")
        case g.Size():
            _count(node, 0)
            require(result.dtype.is_integer and not result.shape, "is not an integer of rank 0")
        case g.Iota():
            _count(node, 0)
            require(result.dtype.is_integer and result.rank == 1, "is not a vector of integers")
        case g.Apply(callee):
            _verify_pointwise(node)
            verify_callee(callee, dtypes_of(operands), result.dtype)
        case g.Invoke():
            _count(node, len(operands), len(node.results))
            verify_invocation(op, dtypes_of(operands), dtypes_of(node.results))
        case g.HostCall(_, aliases):
            _count(node, len(operands), len(node.results))
            sizes = [[x.size * x.dtype.itemsize for x in part] for part in (operands, node.results)]
            require(all(sizes[0][i] == sizes[1][o] for i, o in aliases), "aliases arrays of different sizes")
        case g.Windows():
            _verify_windows(op, _moved(node), result)
        case g.Strided(strides):
            require(_moved(node).rank == 1, "needs a flat operand")
            require(len(strides) == result.rank, "needs a stride per axis")
        case g.Pad(lows, steps):
            x = _moved(node, 2)
            require(operands[1].type == (x.dtype, ()), "needs a scalar of its type to fill with")
            require(len(lows) == len(steps) == x.rank == result.rank, "needs a low edge and a step per axis")
            require(all(step > 0 for step in steps), "needs positive steps")
        case g.Concatenate(axis):
            _verify_concatenation(node, axis)
        case g.Stored():
            _gives(node, _moved(node).shape)
        case g.Gather(axes):
            x = _moved(node, 1 + len(axes))
            window = _window(result.shape, x, axes, operands[1:])
            require(may_be_empty(result.shape) or _may_fit(window, x.shape), "reads too large a window")
        case g.Update():
            x = _moved(node, 2 + result.rank)
            _gives(node, x.shape)
            require(operands[1].dtype is x.dtype, "writes a window of another type")
            require(operands[1].rank == x.rank, "writes a window of another rank")
            _window(operands[1].shape, x, range(x.rank), operands[2:])
            require(_may_fit(operands[1].shape, x.shape), "writes too large a window")
        case g.Scatter(axes):
            _verify_scatter(node, axes)
        case g.Reduce(axes):
            shape = _verify_fold(node, axes)
            _gives(node, tuple(size for axis, size in enumerate(shape) if axis not in axes))
        case g.Scan(axis):
            _gives(node, _verify_fold(node, (axis,)))
        case g.Sort():
            _verify_sort(node, op)
        case g.Attend(_, axis):
            _count(node, 3, 3)
            shape = (*result.shape, *operands[0].shape[-1:])
            wanted = [Type(x, (*shape[:axis], *shape[axis + 1 :])) for x in (DType.F32, DType.BOOL)]
            wanted += [Type(DType.F32, x) for x in (shape, *[result.shape] * 3)]
            require(_may_have([*operands, *node.results], wanted), "needs scores, their mask and values")
        case g.Dot() | g.Scores():
            _verify_dot(node, op)
        case g.WordDot():
            _verify_word_dot(node, op)
        case g.While():
            _count(node, len(node.results), len(node.results), 2)
            state, (condition, body) = [x.type for x in node.results], node.regions
            require(_may_have(operands, state), "starts from a state of other types")
            _verify_signature(condition, state, [_BOOL])
            _verify_signature(body, state, state)
        case g.Case():
            _count(node, 1, len(node.results), max(len(node.regions), 1))
            require(operands[0].type == _I32, "needs an i32 scalar to choose by")
            for branch in node.regions:
                _verify_signature(branch, (), [x.type for x in node.results])
        case _:
            assert_never(op)


def _are_axes(axes: Sequence[int], rank: int) -> bool:
    return len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes)


def _may_fit(window: Shape, shape: Shape) -> bool:
    return all(map(may_be_at_most, window, shape))


def _may_have(values: Sequence[Value], types: Sequence[Type]) -> bool:
    return len(values) == len(types) and all(
        x.dtype is dtype and may_match(x.shape, shape)
        for x, (dtype, shape) in zip(values, types, strict=True)
    )


def _count(node: Node, operands: int, results: int = 1, regions: int = 0) -> None:
    require(len(node.operands) == operands, "has the wrong number of operands")
    require(len(node.results) == results, "has the wrong number of results")
    require(len(node.regions) == regions, "has the wrong number of regions")


def _gives(node: Node, shape: Shape) -> None:
    for result in node.results:
        require(may_match(result.shape, shape), "gives the wrong shape")


def _moved(node: Node, operands: int = 1) -> Value:
    """The first operand, whose elements the op only moves."""
    _count(node, operands)
    require(node.operands[0].dtype is node.results[0].dtype, "changes the type of what it moves")
    return node.operands[0]


def _verify_signature(region: Region, parameters: Sequence[Type], results: Sequence[Type]) -> None:
    require(_may_have(region.parameters, parameters), "has a region that takes the wrong types")
    require(_may_have(region.results, results), "has a region that gives the wrong types")


def _verify_pointwise(node: Node) -> None:
    _count(node, len(node.operands))
    for x in node.operands:
        require(may_match(x.shape, node.results[0].shape), "mixes shapes")


def _verify_windows(op: g.Windows, x: Value, result: Value) -> None:
    require(len(op.steps) == len(op.dilations) == x.rank, "needs a step and a dilation per axis")
    require(result.rank == 2 * x.rank, "does not double the rank")
    if not may_be_empty(result.shape):
        for axis, extent in enumerate(x.shape):
            places, size = result.shape[axis :: x.rank]
            last = (places - 1) * op.steps[axis] + (size - 1) * op.dilations[axis]
            require(may_be_inside(last, extent), "has a window that lies outside")


def _verify_concatenation(node: Node, axis: int) -> None:
    _count(node, max(len(node.operands), 1))
    dtype, shape = node.results[0].type
    require(0 <= axis < len(shape), "joins along an axis that it lacks")
    for part in node.operands:
        require(part.dtype is dtype, "joins a part of another type")
        wanted = (*shape[:axis], *part.shape[axis : axis + 1], *shape[axis + 1 :])
        require(part.rank == len(shape) and may_match(part.shape, wanted), "joins a part of another shape")
    joined = total(part.shape[axis] for part in node.operands)
    require(may_be_equal(joined, shape[axis]), "is not as long as its parts")


def _window(shape: Shape, x: Value, axes: Sequence[int], starts: Sequence[Value]) -> Shape:
    """The window into `x` that ends the shape. What comes before it is the starts' batch."""
    batch = len(shape) - x.rank
    require(batch >= 0, "has a window of too few axes")
    require(_are_axes(axes, x.rank), "indexes an axis twice, or one that is not there")
    for start in starts:
        require(start.dtype.is_integer, "needs integer starts")
        require(may_match(start.shape, shape[:batch]), "has starts that are not of its batch's shape")
    return shape[batch:]


def _common_shape(node: Node, tensors: Sequence[Value]) -> Shape:
    """Of tensors that the op takes together, one for each result."""
    shape = tensors[0].shape
    require(dtypes_of(tensors) == dtypes_of(node.results), "takes tensors of other types than it gives")
    require(all(may_match(x.shape, shape) for x in tensors), "takes tensors of different shapes")
    return shape


def _scalars(node: Node) -> list[Type]:
    return [Type(x.dtype, ()) for x in node.results]


def _verify_scatter(node: Node, axes: tuple[int, ...]) -> None:
    count, operands, scalars = len(node.results), node.operands, _scalars(node)
    _count(node, 2 * count + len(axes), count, 1)
    shape, updates = _common_shape(node, operands[:count]), _common_shape(node, operands[count : 2 * count])
    _gives(node, shape)
    window = _window(updates, operands[0], axes, operands[2 * count :])
    # Only along the indexed axes does anything test the range at run time.
    fits = (may_be_at_most(size, shape[axis]) for axis, size in enumerate(window) if axis not in axes)
    require(may_be_empty(updates) or all(fits), "has updates larger than their target")
    _verify_signature(node.regions[0], scalars * 2, scalars)


def _verify_fold(node: Node, axes: tuple[int, ...]) -> Shape:
    """Returns the shape of the tensors that are reduced or scanned."""
    count, scalars = len(node.results), _scalars(node)
    _count(node, 2 * count, count, 1)
    shape = _common_shape(node, node.operands[:count])
    require(_are_axes(axes, len(shape)), "combines an axis twice, or one that is not there")
    require(_may_have(node.operands[count:], scalars), "needs an initial scalar of each type")
    _verify_signature(node.regions[0], scalars * 2, scalars)
    return shape


def _verify_sort(node: Node, op: g.Sort) -> None:
    _count(node, len(node.results), len(node.results), 1)
    shape = _common_shape(node, node.operands)
    require(0 <= op.axis < len(shape), "sorts along an axis that it lacks")
    kept = shape[op.axis] if op.kept is None else op.kept
    require(may_be_at_most(kept, shape[op.axis]), "keeps more than there is")
    _gives(node, (*shape[: op.axis], kept, *shape[op.axis + 1 :]))
    _verify_signature(node.regions[0], [x for x in _scalars(node) for _ in range(2)], [_BOOL])


def _verify_dot(node: Node, op: g.Dot | g.Scores) -> None:
    _count(node, 4 if node.operands[2:] else 2)
    (left, right, *limits), result = node.operands, node.results[0]
    require(left.dtype is right.dtype is result.dtype, "multiplies other types than it gives")
    require((len(op.left_labels), len(op.right_labels)) == (left.rank, right.rank), "needs a label per axis")
    labels, sizes = (*op.left_labels, *op.right_labels), (*left.shape, *right.shape)
    by_label = dict(zip(labels, sizes, strict=True))
    require(sorted(by_label) == list(range(max(len(by_label), result.rank))), "leaves out a label")
    summed = range(result.rank, len(by_label))
    require(all(x in op.left_labels and x in op.right_labels for x in summed), "sums one operand alone")
    require(may_match(sizes, tuple(by_label[label] for label in labels)), "gives a label two sizes")
    _gives(node, tuple(by_label[label] for label in range(result.rank)))
    if limits:
        require(_may_have(limits, [_I32, _I32]), "needs i32 scalars for its start and stop")
        require(len(summed) == 1, "has a start and a stop, but not one summed axis")


def _verify_word_dot(node: Node, op: g.WordDot) -> None:
    counts = {Words.HALVES: [2], Words.NIBBLES: [5]}.get(op.words, [3, 5])
    _count(node, len(node.operands) if len(node.operands) in counts else counts[0])
    (left, right, *others), result = node.operands, node.results[0]
    labels, sizes = (*op.left_labels, *op.right_labels), (*left.shape[:-1], *right.shape[:-1])
    require(len(labels) == len(sizes), "needs a label for each axis but the last")
    by_label = dict(zip(labels, sizes, strict=True))
    sides = [tuple(by_label[x] for x in own) for own in (op.left_labels, op.right_labels)]
    words = right.shape[-1] * (1 + (op.words is Words.NIBBLES)), right.shape[-1]
    wanted = [Type(DType.U32, (*shape, count)) for shape, count in zip(sides, words, strict=True)]
    wanted += [Type(DType.I32, sides[0]), *(Type(DType.F32, shape) for shape in sides)][: len(others)]
    require(_may_have(node.operands, wanted), "has factors of the wrong types")
    require(result.dtype is (DType.I32 if len(others) == 1 else DType.F32), "sums in the wrong type")
    _gives(node, tuple(by_label.get(label, -1) for label in range(result.rank)))
