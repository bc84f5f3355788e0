"""How any front end says that one op cannot be compiled."""

from collections.abc import Sequence

from tensorkiln.ir.index import Index

_MOST_LISTED = 200


class UnsupportedError(Exception):
    """Why one op cannot be compiled. The front end adds which op it is, and where."""


def fixed(size: Index, what: str) -> int:
    if not isinstance(size, int):
        raise UnsupportedError(f"{what} must be known when compiling")
    return size


class RefusalsError(Exception):
    """Its arguments are all of a model's refusals, each with its op and place."""


def listing(source: str, refusals: Sequence[str]) -> str:
    lines = list(dict.fromkeys(refusals))
    listed = lines[:_MOST_LISTED] + [f"and {len(lines) - _MOST_LISTED} more"] * (len(lines) > _MOST_LISTED)
    return f"{source} cannot be compiled:\n" + "\n".join(f"  {x}" for x in listed)
