"""What is known about run-time sizes: the checks that a call must pass, and what follows from them."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.ir import index as ix
from tensorkiln.ir.graph import Check
from tensorkiln.ir.index import Atom, Binary, Index, Sum, Symbol


class Sizes:
    """Outlives an attempt to translate: an equality that one finds shapes the next one's arguments."""

    def __init__(self) -> None:
        self.checks: dict[Index, Check] = {}
        self.has_news = False  # Whether an argument's size has been restated since the attempt began.
        self.is_misled = False  # After a refusal, sizes may be a stand-in's, and prove nothing.
        self.place = "an op"  # What a check that the program does not word itself will blame.
        self._restated: dict[Atom, Index] = {}
        self._least: dict[Atom, int] = {}

    def argument_size(self, number: int) -> Index:
        """The nth unknown size among the arguments, in terms of as few symbols as possible."""
        return self._restated.get(Symbol(number), Symbol(number).value)

    def is_at_most(self, left: Index, right: Index) -> bool:
        gap = right - left
        if ix.is_at_most(0, gap) or gap in self.checks:
            return True
        if isinstance(gap, int):
            return False
        return ix.is_at_most(0, ix.substitute(gap, {s: s.value + least for s, least in self._least.items()}))

    def simplify(self, index: Index) -> Index:
        """Resolves each `min` and `max` that the checks decide."""
        if isinstance(index, int) or not any(
            isinstance(a, Binary) for atoms, _ in index.terms for a in atoms
        ):
            return index
        terms = (ix.product(map(self._simplify_atom, atoms)) * scale for atoms, scale in index.terms)
        return ix.total(terms) + index.constant

    def _simplify_atom(self, atom: Atom) -> Index:
        if not isinstance(atom, Binary):
            return atom.value
        left, right = self.simplify(atom.left), self.simplify(atom.right)
        if atom.op in ("min", "max"):
            for small, large in ((left, right), (right, left)):
                if self.is_at_most(small, large):
                    return small if atom.op == "min" else large
        return ix.apply(atom.op, left, right)

    def require(self, holds: Index, message: str, values: Sequence[Index] = ()) -> None:
        """That `holds >= 0` on every call."""
        if self.is_misled:
            return
        if isinstance(holds, int) and holds < 0:
            for number, value in enumerate(values):
                message = message.replace(f"{{{number}}}", str(value))
            raise UnsupportedError(message)
        if self.is_at_most(0, holds):
            return
        self.checks[holds] = Check(holds, message, tuple(values))
        match _only_term(holds):
            case (Symbol() as symbol, scale, constant) if scale > 0:
                self._least[symbol] = -(constant // scale)
            case (Binary(op="div", right=int(divisor)) as quotient, 1, constant):
                match _only_term(quotient.left):
                    case (Symbol() as symbol, 1, offset):
                        self._least[symbol] = max(self._least.get(symbol, 0), -constant * divisor - offset)

    def require_at_most(self, left: Index, right: Index) -> None:
        self.require(right - left, f"{self.place} needs a size of {{0}} to be at most {{1}}", (left, right))

    def require_equal(
        self, left: Index, right: Index, message: str = "", values: Sequence[Index] = ()
    ) -> None:
        if left == right or self.is_misled:
            return
        if not message:
            message, values = (
                f"{self.place} needs two sizes to be equal, but they are {{0}} and {{1}}",
                (left, right),
            )
        self.require(left - right, message, values)
        self.require(right - left, message, values)
        self._learn(self._restate(left - right) if self.has_news else left - right)

    def _restate(self, index: Index) -> Index:
        return ix.substitute(index, self._restated)

    def _learn(self, zero: Index) -> None:
        """Solves `zero == 0` for a symbol, where that is simple."""
        if isinstance(zero, int):
            return
        match _only_term(zero):
            case (Binary(op="mod", right=int(modulus)) as remainder, 1 | -1, 0):
                match _only_term(remainder.left):
                    case (Symbol() as symbol, 1, offset) if symbol not in self._restated:
                        self._replace(symbol, remainder.left // modulus * modulus - offset)
                return
        alone = [(a[0], s) for a, s in zero.terms if len(a) == 1 and isinstance(a[0], Symbol) and abs(s) == 1]
        # Prefer to keep earlier arguments' symbols, and to state a sum by its parts.
        for symbol, scale in sorted(alone, key=lambda term: -term[0].number):
            solution = symbol.value - zero * scale
            is_size = not isinstance(solution, Sum) or all(factor > 0 for _, factor in solution.terms)
            if symbol not in ix.leaves(solution) and symbol not in self._restated and is_size:
                self._replace(symbol, solution)
                return

    def _replace(self, symbol: Symbol, index: Index) -> None:
        self._restated = {old: ix.substitute(new, {symbol: index}) for old, new in self._restated.items()}
        self._restated[symbol] = index
        self.has_news = True


def _only_term(index: Index) -> tuple[Atom, int, int] | None:
    """`(atom, scale, constant)`, if the index is `scale * atom + constant`."""
    if isinstance(index, Sum) and len(index.terms) == 1 and len(index.terms[0][0]) == 1:
        return index.terms[0][0][0], index.terms[0][1], index.constant
    return None


class StaleSizesError(Exception):
    """The arguments' sizes can now be stated more simply, so translation should start again."""
