"""Maps whose innermost axes are too short for vectors, as in complex numbers, points and small matrices.

Vectors run along the next axis; the short ones are unrolled, and their values are shuffled into whole stores.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from tensorkiln.ir.index import estimate, is_at_most, leaves, stride_of, strides, substitute
from tensorkiln.ir.kernel import Kind, Stage, Store, reindexer
from tensorkiln.ir.scalar import Argument, Expr, Holds, call, rewrite
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.nests import Span, points, size_of
from tensorkiln.schedule.cpu.point import Binding, Context, Lanes, Point
from tensorkiln.schedule.cpu.records import interleave
from tensorkiln.schedule.cpu.vectorising import Body
from tensorkiln.schedule.stages import simple_op, with_results


def short_spans(spans: Sequence[Span], stores: Sequence[Store]) -> tuple[Span, ...]:
    """The innermost ones, if they make a record that every store writes whole, for many records in a row."""
    for count in reversed(range(1, len(spans))):
        along, *short = spans[-count - 1 :]
        width = size_of(short)
        if not isinstance(width, int) or not 1 < width <= tuning.WIDEST_RECORD:
            continue
        least = tuning.SHORT_RECORD + 1 if width <= tuning.SHORT_RECORD else tuning.MANY_RECORDS
        dense = list(strides([span.length for span in (along, *short)]))
        if estimate(along.length) >= least and all(
            store.offset is None and [stride_of(store.index, x.var) for x in (along, *short)] == dense
            for store in stores
        ):
            return tuple(short)
    return ()


def shares_of(body: Body, short: Sequence[Span]) -> dict[Expr, float]:
    """The share of a record's fields for which each node is computed: choices among them are made at once."""
    places, own = _each_point(short), {span.var for span in short}
    fields: dict[Expr, set[int]] = defaultdict(set)
    for store in body.stores:
        fields[store.value].update(range(len(places)))
    shares = {}
    for node in reversed(body.nodes):
        live, choice = fields[node], node.operands[0].op if node.op == "select" else None
        if isinstance(choice, Holds) and leaves(choice.index) <= own:
            first = {n for n in live if is_at_most(0, substitute(choice.index, places[n]))}
            fields[node.operands[1]] |= first
            fields[node.operands[2]] |= live - first
            live = set()
        for operand in node.operands:
            fields[operand] |= live
        distinct = points([span for span in short if span.var in body.depends[node]])
        shares[node] = min(len(live), distinct) / len(places)
    return shares


def store_interleaved(
    context: Context, stores: Sequence[Store], short: Sequence[Span], at: Binding, lanes: Lanes
) -> None:
    b, width, places = context.b, points(short), _each_point(short)
    values = [Point(context, {**at, **x}, lanes).vectors([store.value for store in stores]) for x in places]
    for store, fields in zip(stores, zip(*values, strict=True), strict=True):
        first = substitute(substitute(store.index, {**at, **places[0]}), {lanes.var: 0})
        for number, vector in enumerate(interleave(b, fields)):
            elements = range(number * lanes.count, (number + 1) * lanes.count)
            mask = lanes.mask and b.shuffle(lanes.mask, lanes.mask, [x // width for x in elements])
            b.store(b.address(context.pointers[store.buffer], first + elements.start), vector, mask)


def unrolled(stage: Stage, inner: Sequence[Span]) -> Stage:
    """A short reduction as a map, in which it can be interleaved."""
    totals = list(stage.initials)
    for place in _each_point(inner):
        terms = map(reindexer(partial(substitute, values=place), {}, list(stage.inputs)), stage.inputs)
        totals = _combined(stage, [*totals, *terms])
    return Stage(Kind.MAP, stage.axes, tuple(with_results(stage.stores, totals)))


def _combined(stage: Stage, arguments: Sequence[Expr]) -> list[Expr]:
    """As in any other reduction, a sum of products takes one instruction a step."""
    new = rewrite(stage.combiner, lambda x: arguments[x.op.number] if isinstance(x.op, Argument) else x)
    totals, count = [new[x] for x in stage.combiner], len(stage.inputs)
    for number, (given, term) in enumerate(zip(stage.inputs, arguments[count:], strict=True)):
        if given.op == "mul" and given.dtype.is_float and simple_op(stage, number) == "add":
            totals[number] = call("fma", *term.operands, arguments[number])
    return totals


def _each_point(spans: Sequence[Span]) -> list[Binding]:
    offsets = itertools.product(*(range(estimate(span.length)) for span in spans))
    return [{x.var: x.start + n for x, n in zip(spans, each, strict=True)} for each in offsets]
