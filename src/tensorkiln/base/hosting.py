"""What a program needs of the JAX process that compiled it. None of it is ever in a `.kiln` file."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

TOKEN, DONATED, KEPT = "token", "donated", "kept"
PYTHON_TARGETS = ("xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback")

# A type as NumPy spells it, or TOKEN for what has no buffer; and the sizes.
Operand: TypeAlias = tuple[str, Sequence[int]]


class Site(NamedTuple):
    """A call of a Python callback, or of a handler of XLA's foreign function interface."""

    target: str
    # As JSON. A value is an object of further ones, or [kind, type, bytes in hex].
    attributes: str
    operands: Sequence[Operand]
    results: Sequence[Operand]


class Failure(NamedTuple):
    """Instead of a site: it ends the call, in any process. `{N}` stands for the Nth i64 operand."""

    message: str


class Convention(NamedTuple):
    """How JAX calls the program, which is with tokens among the arrays."""

    name: str = ""
    arguments: Sequence[str] = ()  # Each is TOKEN, DONATED or KEPT.
    results: Sequence[str] = ()  # Each is TOKEN, or a kind of memory.


class Hosting(NamedTuple):
    convention: Convention
    sites: Sequence[Site]  # By the number that the code gives to `call_host`.


def read_hosting(plain: Any) -> Hosting:
    """From what JSON made of one."""
    convention, sites = plain
    return Hosting(Convention(*convention), [Site(*site) for site in sites])
