"""Integer expressions for sizes and addresses.

An `Index` is a plain int, or a `Sum` of products of atoms in one canonical order, so that equal
polynomials compare equal. Every atom knows its range, which lets `//` and `%` cancel. Division
rounds down, as in Python, and a divisor must be positive wherever the result is used.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, Self, TypeAlias

Index: TypeAlias = "int | Sum"
Shape: TypeAlias = "tuple[Index, ...]"
Product: TypeAlias = "tuple[Atom, ...]"

# No size or address gets near this, so it can stand for "unbounded" and keep bounds in ints.
HUGE = 1 << 62
# Programs repeat their layers, and tiles their rows, so the dearer simplifications are remembered.
_REMEMBERED = 2048

BinaryOp: TypeAlias = Literal["div", "mod", "min", "max"]


class Atom(str):
    """A factor of a term. It is its own canonical text, so it hashes and sorts at native speed."""

    low: int
    high: int
    leaves: frozenset[Atom]

    @classmethod
    def _make(cls, text: str, low: int, high: int) -> Self:
        atom = str.__new__(cls, text)
        atom.low, atom.high = low, high
        return atom

    @property
    def value(self) -> Index:
        return self.low if self.low == self.high else Sum((((self,), 1),), 0)


class Var(Atom):
    """A loop variable: 0 <= var < extent."""

    name: str
    extent: Index

    def __new__(cls, name: str, extent: Index) -> Self:
        var = cls._make(f"{name}<{extent}>", 0, max(bounds(extent)[1] - 1, 0))
        var.name, var.extent, var.leaves = name, extent, frozenset((var,))
        return var

    def __reduce__(self) -> tuple[Any, ...]:
        return Var, (self.name, self.extent)


class Symbol(Atom):
    """A size that is known only at run time."""

    number: int

    def __new__(cls, number: int) -> Self:
        symbol = cls._make(f"s{number}", 0, HUGE)
        symbol.number, symbol.leaves = number, frozenset((symbol,))
        return symbol

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.number,)


class Binary(Atom):
    """What a polynomial cannot say: `div`, `mod`, `min` or `max` of two indices."""

    op: BinaryOp
    left: Index
    right: Index

    def __new__(cls, op: BinaryOp, left: Index, right: Index) -> Self:
        (a, b), (c, d) = bounds(left), bounds(right)
        if op == "div":
            c, d = max(c, 1), max(d, 1)
            low, high = min(a // c, a // d), max(b // c, b // d)
        elif op == "mod":
            low, high = 0, max(min(d - 1, b) if a >= 0 else d - 1, 0)
        else:
            low, high = (min(a, c), min(b, d)) if op == "min" else (max(a, c), max(b, d))
        atom = cls._make(f"{op}({left}, {right})", low, high)
        atom.op, atom.left, atom.right, atom.leaves = op, left, right, leaves(left) | leaves(right)
        return atom

    def __reduce__(self) -> tuple[Any, ...]:
        return Binary, (self.op, self.left, self.right)


class Sum:
    """`constant + Σ coefficient * product`, with at least one term. Build one with operators."""

    __slots__ = ("_bounds", "_leaves", "constant", "terms")

    def __init__(self, terms: tuple[tuple[Product, int], ...], constant: int) -> None:
        self.terms = terms
        self.constant = constant
        self._bounds: tuple[int, int] | None = None
        self._leaves: frozenset[Atom] | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sum) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        return hash((self.terms, self.constant))

    def __repr__(self) -> str:
        parts = ["*".join(atoms if scale == 1 else (str(scale), *atoms)) for atoms, scale in self.terms]
        return " + ".join([*parts, str(self.constant)] if self.constant else parts)

    def __add__(self, other: Index) -> Index:
        if isinstance(other, int):
            return Sum(self.terms, self.constant + other) if other else self
        return total((self, other))

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, int):
            if other in (0, 1):
                return self if other else 0
            return Sum(tuple([(atoms, scale * other) for atoms, scale in self.terms]), self.constant * other)
        terms: dict[Product, int] = {}
        for left, left_scale in _all_terms(self):
            for right, right_scale in _all_terms(other):
                atoms = tuple(sorted(left + right))
                terms[atoms] = terms.get(atoms, 0) + left_scale * right_scale
        return _from_terms(terms, terms.pop((), 0))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return _divide(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return _divide(other, self)

    def __mod__(self, other: Index) -> Index:
        return _modulo(self, other)

    def __rmod__(self, other: Index) -> Index:
        return _modulo(other, self)


def _from_terms(terms: Mapping[Product, int], constant: int) -> Index:
    kept = [term for term in terms.items() if term[1]]
    kept.sort()
    return Sum(tuple(kept), constant) if kept else constant


def _all_terms(index: Index) -> tuple[tuple[Product, int], ...]:
    """The terms, with the constant as a term of no atoms."""
    if isinstance(index, int):
        return (((), index),)
    return (*index.terms, ((), index.constant)) if index.constant else index.terms


def _term(atoms: Product, scale: int) -> Index:
    return Sum(((atoms, scale),), 0) if atoms and scale else scale


def _only_binary(index: Index, op: BinaryOp) -> Binary | None:
    """The atom, if `index` is one `op` plus a constant."""
    if isinstance(index, Sum) and len(index.terms) == 1:
        atoms, scale = index.terms[0]
        if scale == 1 and len(atoms) == 1 and isinstance(atoms[0], Binary) and atoms[0].op == op:
            return atoms[0]
    return None


def total(indices: Iterable[Index]) -> Index:
    terms: dict[Product, int] = {}
    constant = 0
    for index in indices:
        if isinstance(index, int):
            constant += index
            continue
        constant += index.constant
        for atoms, scale in index.terms:
            terms[atoms] = terms.get(atoms, 0) + scale
    return _from_terms(terms, constant)


def product(indices: Iterable[Index]) -> Index:
    return math.prod(indices)


def bounds(index: Index) -> tuple[int, int]:
    """A least and a greatest value, both inclusive."""
    if isinstance(index, int):
        return index, index
    if index._bounds is None:
        low = high = index.constant
        for atoms, scale in index.terms:
            least = most = scale
            for atom in atoms:
                corners = (least * atom.low, least * atom.high, most * atom.low, most * atom.high)
                least, most = min(corners), max(corners)
            low, high = low + least, high + most
        index._bounds = low, high
    return index._bounds


def leaves(index: Index) -> frozenset[Atom]:
    """The variables and symbols that the value depends on."""
    if isinstance(index, int):
        return frozenset()
    if index._leaves is None:
        index._leaves = frozenset().union(*(atom.leaves for atoms, _ in index.terms for atom in atoms))
    return index._leaves


def atoms_in(index: Index) -> Iterator[Atom]:
    """Every atom at any depth, in a fixed order."""
    for atoms, _ in _all_terms(index):
        for atom in atoms:
            yield atom
            if isinstance(atom, Binary):
                yield from atoms_in(atom.left)
                yield from atoms_in(atom.right)


def is_at_most(left: Index, right: Index) -> bool:
    """Whether `left <= right` can be proved."""
    gap = left - right
    low, high = bounds(gap)
    if high <= 0 or low > 0:
        return high <= 0
    # Numeric bounds forget that a variable stays below a symbolic extent.
    return high > HUGE >> 16 and (bounds(_ceiling(gap))[1] <= 0 or _is_covered(gap))


def _is_covered(gap: Index) -> bool:
    """Whether `gap <= 0` because it subtracts a size that was rounded up, or the larger of two."""
    if isinstance(gap, int) or len(gap.terms) > 2:  # In a longer sum the choices would multiply.
        return False
    for (atom, *others), scale in gap.terms:
        if scale < 0 and not others and isinstance(atom, Binary):
            rest = gap - scale * atom.value
            # max(a, b) >= a, b
            if atom.op == "max":
                return is_at_most(rest, -scale * atom.left) or is_at_most(rest, -scale * atom.right)
            # d * (x // d) >= x - d + 1
            if atom.op == "div" and isinstance(atom.right, int):
                return is_at_most(rest * atom.right, -scale * (atom.left - atom.right + 1))
    return False


def _ceiling(index: Index) -> Index:
    """An upper bound in terms of symbols, as far as one is known."""
    parts: list[Index] = []
    for atoms, scale in _all_terms(index):
        if scale > 0 and all(atom.low >= 0 for atom in atoms):
            parts.append(product(map(_atom_ceiling, atoms)) * scale)
        else:
            parts.append(_term(atoms, scale))
    return total(parts)


def _atom_ceiling(atom: Atom) -> Index:
    if isinstance(atom, Var):
        return atom.extent - 1
    if isinstance(atom, Binary) and atom.op == "mod":
        return atom.right - 1
    return atom.value


def _split(index: Index, divisor: Index) -> tuple[Index, Index]:
    """Some `whole, rest` with `index == whole * divisor + rest`, taking out what plainly divides."""
    if isinstance(divisor, int):
        if isinstance(index, int):
            return divmod(index, divisor)
        whole = {atoms: scale // divisor for atoms, scale in index.terms if scale % divisor == 0}
        rest = {atoms: scale for atoms, scale in index.terms if scale % divisor}
        return _from_terms(whole, index.constant // divisor), _from_terms(rest, index.constant % divisor)
    leading, leading_scale = max(divisor.terms, key=lambda term: len(term[0]))
    parts = []
    for atoms, scale in _all_terms(index):
        if scale % leading_scale == 0 and all(atoms.count(a) >= leading.count(a) for a in leading):
            others = list(atoms)
            for atom in leading:
                others.remove(atom)
            parts.append(_term(tuple(others), scale // leading_scale))
    quotient = total(parts)
    return quotient, index - quotient * divisor


def exact_quotient(index: Index, divisor: Index) -> Index | None:
    """`index / divisor`, if that is provably whole."""
    if divisor == 0:
        return None
    whole, rest = _split(index, divisor)
    return whole if rest == 0 else None


def _is_digit(index: Index, base: Index) -> bool:
    return bounds(index)[0] >= 0 and is_at_most(index + 1, base)


def _reduce(index: Index, divisor: Index) -> tuple[Index, Index]:
    """`_split`, with the rest moved into [0, divisor) if its whole range lies in one period."""
    whole, rest = _split(index, divisor)
    if isinstance(divisor, int):
        low, high = bounds(rest)
        if low // divisor == high // divisor:
            return whole + low // divisor, rest - low // divisor * divisor
    return whole, rest


def _common_factor(index: Index, divisor: Index) -> tuple[Index, Index, Index, Index] | None:
    """`(g, a, b, divisor / g)` with `index == g*a + b` and `0 <= b < g`."""
    candidates: list[Index] = []
    for atoms, scale in _all_terms(index):
        if isinstance(divisor, int):
            candidates.append(math.gcd(scale, divisor))
        else:
            candidates.append(_term(tuple(a for a in atoms if isinstance(a, Symbol)), abs(scale)))
    for factor in sorted(dict.fromkeys(candidates), key=lambda factor: -bounds(factor)[1]):
        if factor != 1 and factor != divisor and (others := exact_quotient(divisor, factor)) is not None:
            whole, rest = _reduce(index, factor)
            if _is_digit(rest, factor):
                return factor, whole, rest, others
    return None


@lru_cache(maxsize=_REMEMBERED)
def _divide(index: Index, divisor: Index) -> Index:
    whole, rest = _reduce(index, divisor)
    if rest == 0 or _is_digit(rest, divisor):
        return whole
    # (g*a + b) // (g*m) == a // m
    if found := _common_factor(rest, divisor):
        return whole + found[1] // found[3]
    # (x // a + c) // d == (x + c*a) // (a*d)
    if inner := _only_binary(rest, "div"):
        return whole + (inner.left + (rest - inner.value) * inner.right) // (inner.right * divisor)
    # (x % (d*m)) // d == (x // d) % m
    inner = _only_binary(rest, "mod")
    if inner and rest == inner.value and (others := exact_quotient(inner.right, divisor)) is not None:
        return whole + inner.left // divisor % others
    return whole + Binary("div", rest, divisor).value


@lru_cache(maxsize=_REMEMBERED)
def _modulo(index: Index, divisor: Index) -> Index:
    _, rest = _reduce(index, divisor)
    if rest == 0 or _is_digit(rest, divisor):
        return rest
    # (g*a + b) % (g*m) == g * (a % m) + b
    if found := _common_factor(rest, divisor):
        factor, whole, digit, others = found
        return factor * (whole % others) + digit
    # (x % (d*m) + c) % d == (x + c) % d
    inner = _only_binary(rest, "mod")
    if inner and exact_quotient(inner.right, divisor) is not None:
        return (rest - inner.value + inner.left) % divisor
    return Binary("mod", rest, divisor).value


def minimum(left: Index, right: Index) -> Index:
    if is_at_most(left, right):
        return left
    return right if is_at_most(right, left) else Binary("min", left, right).value


def maximum(left: Index, right: Index) -> Index:
    if is_at_most(left, right):
        return right
    return left if is_at_most(right, left) else Binary("max", left, right).value


def ceil_divide(index: Index, divisor: Index) -> Index:
    return (index + divisor - 1) // divisor


def _recombine(index: Index) -> Index:
    """Join the digits of one number: `x % d + d * (x // d % m) == x % (d*m)`, and likewise at the top."""
    terms = _all_terms(index)
    for atoms, scale in terms:
        for position, digit in enumerate(atoms):
            if not (isinstance(digit, Binary) and digit.op == "mod"):
                continue
            if isinstance(digit.right, int) and all(other % (scale * digit.right) for _, other in terms):
                continue  # No term can be the next digit.
            weight = _term(atoms[:position] + atoms[position + 1 :], scale)
            upper = digit.left // digit.right
            options = [(upper, digit.left)]
            for other in dict.fromkeys(atom for term, _ in terms for atom in term):
                if isinstance(other, Binary) and other.op == "mod" and other.left == upper:
                    options.append((other.value, digit.left % (digit.right * other.right)))
            for high, joined in options:
                replaced = weight * (digit.value + digit.right * high)
                if isinstance(replaced, Sum) and all(term in terms for term in replaced.terms):
                    return _recombine(index - replaced + weight * joined)
    return index


def substitute(index: Index, values: Mapping[Any, Index]) -> Index:
    """Replace variables or symbols, all at once, and simplify."""
    if isinstance(index, int) or leaves(index).isdisjoint(values):
        return index
    parts: list[Index] = [index.constant]
    for atoms, scale in index.terms:
        part: Index = scale
        for atom in atoms:
            part = _substitute_atom(atom, values) * part
        parts.append(part)
    result = total(parts)
    return _recombine(result) if isinstance(result, Sum) and len(result.terms) > 1 else result


def _substitute_atom(atom: Atom, values: Mapping[Any, Index]) -> Index:
    if not isinstance(atom, Binary):
        return values[atom] if atom in values else atom.value  # noqa: SIM401  # Builds no default.
    if atom.leaves.isdisjoint(values):
        return atom.value
    return apply(atom.op, substitute(atom.left, values), substitute(atom.right, values))


def apply(op: BinaryOp, left: Index, right: Index) -> Index:
    """The simplified form of a `Binary`."""
    if op in ("min", "max"):
        return minimum(left, right) if op == "min" else maximum(left, right)
    if right == 0:  # The stride of an empty tensor: no element is ever read through it.
        return 0
    return left // right if op == "div" else left % right


def stride_of(index: Index, var: Atom) -> Index | None:
    """How far `index` moves when `var` moves by one; None unless that is the same everywhere."""
    parts: list[Index] = []
    if var in leaves(index):
        for atoms, scale in _all_terms(index):
            if len(atoms) == 1 and isinstance(atoms[0], Var):
                parts += [scale] * (atoms[0] == var)
            elif (users := [atom for atom in atoms if var in atom.leaves]) == [var]:
                parts.append(_term(tuple(atom for atom in atoms if atom != var), scale))
            elif users:
                return None
    return total(parts)


def strides(shape: Sequence[Index]) -> list[Index]:
    """Row-major strides."""
    result: list[Index] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        result[axis - 1] = result[axis] * shape[axis]
    return result


def flatten(position: Sequence[Index], shape: Sequence[Index]) -> Index:
    return _flatten(tuple(position), tuple(shape))


@lru_cache(maxsize=_REMEMBERED)
def _flatten(position: Shape, shape: Shape) -> Index:
    return _recombine(total(i * stride for i, stride in zip(position, strides(shape), strict=True)))


def unflatten(flat: Index, shape: Sequence[Index]) -> Shape:
    position: list[Index] = []
    is_leading = True  # The leading axis needs no wrapping, which keeps its index simple.
    for size, stride in zip(shape, strides(shape), strict=True):
        if size == 1:
            position.append(0)
            continue
        digit = apply("div", flat, stride)
        position.append(digit if is_leading else apply("mod", digit, size))
        is_leading = False
    return tuple(position)


def reshape_position(position: Sequence[Index], shape: Sequence[Index], new_shape: Sequence[Index]) -> Shape:
    """The place in `new_shape` of the element at `position` in `shape`."""
    return _reshape_position(tuple(position), tuple(shape), tuple(new_shape))


@lru_cache(maxsize=_REMEMBERED)
def _reshape_position(position: Shape, shape: Shape, new_shape: Shape) -> Shape:
    # Runs of axes with equal products map onto each other alone, which needs the fewest divisions.
    result: list[Index] = []
    start = 0
    for end in range(1, len(shape) + 1):
        size = product(shape[start:end])
        for new_end in range(len(result), len(new_shape) + 1):
            if product(new_shape[len(result) : new_end]) == size:
                flat = flatten(position[start:end], shape[start:end])
                result += unflatten(flat, new_shape[len(result) : new_end])
                start = end
                break
    return (*result, *unflatten(flatten(position[start:], shape[start:]), new_shape[len(result) :]))


def estimate(index: Index) -> int:
    """A typical value of a size, for cost models."""
    if isinstance(index, int):
        return index
    typical = substitute(index, dict.fromkeys((a for a in leaves(index) if isinstance(a, Symbol)), 128))
    return max(bounds(typical)[1], 1)
