"""Contract stages with too few columns to fill a vector. Each column then has a lane for several terms.

Neighbouring terms of the left operand are broadcast together, which costs no more than one.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.ir.index import estimate, substitute
from tensorkiln.ir.loops import Register
from tensorkiln.ir.loops_builder import State
from tensorkiln.ir.scalar import Access, Expr
from tensorkiln.schedule.cpu import tuning
from tensorkiln.schedule.cpu.contractions import ContractSchedule
from tensorkiln.schedule.cpu.nests import Span, full_vectors, nest, points
from tensorkiln.schedule.cpu.operands import is_dense_along
from tensorkiln.schedule.cpu.point import Binding, Lanes, Point


class NarrowSchedule(ContractSchedule):
    def _tile(
        self,
        left: Expr,
        right: Expr,
        rows: Span,
        columns: Span,
        inner: Sequence[Span],
        at: Binding,
        ahead: Access | None,
    ) -> State:
        context, b, width, (*outer, last) = self.context, self.context.b, self.tile.lanes, inner
        terms = context.lanes_of(self.dtype) // width
        is_long = estimate(last.length) >= terms and points(inner) >= tuning.SIDE_BY_SIDE_TERMS
        if terms == 1 or not (is_long and is_dense_along(left, last.var)):
            return super()._tile(left, right, rows, columns, inner, at, ahead)
        row_places, ((column, lanes),) = self._places(rows, columns)

        def step(at: Binding, together: Lanes, totals: State) -> State:
            firsts = [substitute(at[last.var], {together.var: n}) for n in range(terms)]
            places = (Point(context, {**at, last.var: x, self.column: column}, lanes) for x in firsts)
            across, results = self._side_by_side([x.vectors([right])[0] for x in places]), []
            for first in firsts:
                self._prefetch(ahead, {**at, last.var: first})
            for place, total in zip(row_places, totals, strict=True):
                (x,) = Point(context, {**at, self.row: place}, together).vectors([left])
                results.append(self._add_product(b.shuffle(x, x, [*range(terms)] * width), across, total))
            return results

        zeros = [b.constant(0, self.dtype, width * terms)] * self.tile.rows
        wide = nest(b, outer, at, lambda at, sums: full_vectors(b, last, terms, at, step, sums)[0], zeros)
        totals = [self._by_column(x) for x in wide]
        rest = Span(last.var, last.start + last.length // terms * terms, last.length % terms)
        if rest.length == 0:
            return totals
        others = super()._tile(left, right, rows, columns, [*outer, rest], at, None)
        return [b.apply("add", *pair) for pair in zip(totals, others, strict=True)]

    def _side_by_side(self, terms: Sequence[Register]) -> Register:
        """Each column's terms, one column after another."""
        b, count, width = self.context.b, len(terms), self.tile.lanes
        while len(terms) > 1:
            terms = [
                b.shuffle(x, y, range(2 * x.lanes)) for x, y in zip(terms[::2], terms[1::2], strict=True)
            ]
        return b.shuffle(terms[0], terms[0], [n % count * width + n // count for n in range(count * width)])

    def _by_column(self, sums: Register) -> Register:
        b = self.context.b
        while sums.lanes > self.tile.lanes:
            sums = b.apply("add", *(b.shuffle(sums, sums, range(n, sums.lanes, 2)) for n in range(2)))
        return sums
