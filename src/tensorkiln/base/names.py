"""The names of arrays that lie in containers, as JAX spells them: `params['w']`, `cache[0].keys`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass

_KEY = re.compile(r"""\[(?:'([^']*)'|"([^"]*)"|([0-9]+))\]""")


def leaves(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Each array under its whole name. With no `name`, the outermost keys are names themselves."""
    parts: list[tuple[str, object]]
    if isinstance(value, Mapping):
        parts = [(f"{name}[{key!r}]" if name else str(key), x) for key, x in value.items()]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        parts = [(f"{name}.{key}", x) for key, x in zip(value._fields, value, strict=True)]
    elif isinstance(value, tuple | list):
        parts = [(f"{name}[{number}]", x) for number, x in enumerate(value)]
    elif is_dataclass(value):
        kept = (x.name for x in fields(value) if x.metadata.get("pytree_node", not x.metadata.get("static")))
        parts = [(f"{name}.{key}", getattr(value, key)) for key in kept]
    else:
        yield from () if value is None else [(name, value)]
        return
    for part in parts:
        yield from leaves(*part)


def is_under(name: str | None, root: str) -> bool:
    return name is not None and (name == root or name.startswith((f"{root}[", f"{root}.")))


def dotted(name: str) -> str:
    """`params['a'][0]` as `params.a.0`, which is how files of weights spell it."""
    return _KEY.sub(lambda found: "." + found[found.lastindex or 0], name)


def without_root(name: str, root: str) -> str:
    """`params['a']['w']` as `a['w']`. A name that goes on with a number stays whole."""
    rest = name.removeprefix(root) if is_under(name, root) else ""
    key = _KEY.match(rest)
    if key and key[3] is None:
        return key[key.lastindex or 0] + rest[key.end() :]
    return rest[1:] if rest.startswith(".") else name


def quoted(names: Sequence[str], most: int = 8) -> str:
    """For a message."""
    shown = ", ".join(name if name.isprintable() else ascii(name) for name in names[:most])
    return shown + f" and {len(names) - most} more" * (len(names) > most) if names else "none"


_ONLY_A_POSITION = re.compile(r"result(\[[0-9]+\])*")


def without_positions(name: str) -> str:
    """A result's name within the tuple that it lies in: `result[1]['cache']` is `cache`."""
    positions = _ONLY_A_POSITION.match(name)
    return without_root(name, positions[0]) if positions and positions[1] else name


def result_name(text: str) -> str | None:
    """`result['loss']` is `loss`, and `result[0]` has no name."""
    text = f"result{text}" if text[:1] in "[." else text
    return None if _ONLY_A_POSITION.fullmatch(text) else without_root(text, "result")
