"""Links plain objects into a shared library in memory, in a fiftieth of the time that lld takes to start.

Plain objects hold code and read-only data, and refer to each other only by distance. All that we generate
for a CPU is so.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")

_X86_64, _AARCH64 = 62, 183
_PAGE_BYTES = {_X86_64: 1 << 12, _AARCH64: 1 << 16}  # The largest that Linux may use.
_BITS, _SYMBOLS, _STRINGS, _RELOCATIONS, _HASH, _DYNAMIC, _DYNAMIC_SYMBOLS = 1, 2, 3, 4, 5, 6, 11  # Types.
_WRITTEN, _LOADED, _CODE = 1, 2, 4  # Sections' flags.
_FUNCTION, _GLOBAL = 2, 1
_SEGMENTS = 4


class NotPlainError(Exception):
    """The objects need a whole linker."""


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int = 0
    info: int = 0
    alignment: int = 8
    entry_bytes: int = 0


class _Function(NamedTuple):
    name: bytes
    address: int
    size: int
    is_exported: bool


def _distance(bits: int, shift: int) -> Callable[[int, int, int], int]:
    def patch(word: int, target: int, place: int) -> int:
        if abs(distance := (target - place) >> shift) >> bits - 1:
            raise NotPlainError
        return word >> bits << bits | distance & (1 << bits) - 1

    return patch


def _page(word: int, target: int, place: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _within_page(shift: int) -> Callable[[int, int, int], int]:
    return lambda word, target, _: word | (target & 0xFFF) >> shift << 10


# By machine and type of relocation: the new 32 bits, from the old ones, the target and their own address.
_PATCHES = {
    **dict.fromkeys([(_X86_64, 2), (_X86_64, 4), (_AARCH64, 261)], _distance(32, 0)),
    **dict.fromkeys([(_AARCH64, 282), (_AARCH64, 283)], _distance(26, 2)),
    (_AARCH64, 275): _page,
    **{(_AARCH64, x): _within_page(n) for x, n in {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}.items()},
}


def relocate(objects: Iterable[bytes], aliases: Mapping[str, str]) -> bytes:
    """A use of one of `aliases` means the symbol that it stands for."""
    image = bytearray(_HEADER.size + _SEGMENTS * _SEGMENT.size)
    defined: dict[bytes, int] = {}
    functions: list[_Function] = []
    uses: list[tuple[int, int, int | bytes, int]] = []  # Each has a place, a type, a target and an addend.
    machine = 0
    for data in objects:
        machine = _add_object(data, image, defined, functions, uses)
    defined |= {x.encode(): defined[y.encode()] for x, y in aliases.items() if y.encode() in defined}
    for place, type, symbol, addend in uses:
        target = symbol if isinstance(symbol, int) else defined.get(symbol)
        if target is None or (machine, type) not in _PATCHES:
            raise NotPlainError
        (word,) = struct.unpack_from("<I", image, place)
        struct.pack_into("<I", image, place, _PATCHES[machine, type](word, target + addend, place))
    return _as_library(image, machine, functions)


def _append(image: bytearray, data: bytes, alignment: int = 8) -> int:
    image += bytes(-len(image) % max(alignment, 1))
    image += data
    return len(image) - len(data)


def _add_object(
    data: bytes,
    image: bytearray,
    defined: dict[bytes, int],
    functions: list[_Function],
    uses: list[tuple[int, int, int | bytes, int]],
) -> int:
    """Returns its machine."""

    def contents(section: _Section) -> bytes:
        return data[section.offset : section.offset + section.size]

    _, _, machine, _, _, _, start, *_, count, _ = _HEADER.unpack_from(data)
    sections = [_Section(*x) for x in _SECTION.iter_unpack(data[start : start + count * _SECTION.size])]
    loaded = {number: x for number, x in enumerate(sections) if x.flags & _LOADED}
    if machine not in _PAGE_BYTES or any(x.type != _BITS or x.flags & _WRITTEN for x in loaded.values()):
        raise NotPlainError
    places = {number: _append(image, contents(x), x.alignment) for number, x in loaded.items()}
    targets: list[int | bytes] = []
    for table in (x for x in sections if x.type == _SYMBOLS):
        names = contents(sections[table.link])
        for at, info, visibility, section, value, size in _SYMBOL.iter_unpack(contents(table)):
            name, is_local = names[at : names.index(0, at)], not info >> 4
            targets.append(places[section] + value if section in places else name)
            if section not in places:
                continue
            if not is_local and defined.setdefault(name, places[section] + value) != targets[-1]:
                raise NotPlainError
            is_exported = not is_local and not visibility & 3
            if info & 15 == _FUNCTION:
                functions.append(_Function(name, places[section] + value, size, is_exported))
            elif is_exported:
                raise NotPlainError
    for table in (x for x in sections if x.type == _RELOCATIONS and x.info in places):
        for offset, type, symbol, addend in _RELOCATION.iter_unpack(contents(table)):
            uses.append((places[table.info] + offset, type, targets[symbol], addend))
    return int(machine)


def _as_library(image: bytearray, machine: int, functions: list[_Function]) -> bytes:
    """Adds what a loader and a disassembler need. One table of strings serves all."""
    strings, page, first = bytearray(1), _PAGE_BYTES[machine], _HEADER.size + _SEGMENTS * _SEGMENT.size

    def named(name: bytes) -> int:
        return _append(strings, name + b"\0", 1)

    def symbols(is_exported: bool) -> bytes:
        info = _FUNCTION | _GLOBAL * is_exported << 4
        chosen = (x for x in functions if x.is_exported == is_exported)
        return b"".join(_SYMBOL.pack(named(x.name), info, 0, 1, x.address, x.size) for x in chosen)

    def add(
        name: str, type: int, flags: int, data: bytes, link: int = 0, info: int = 0, entry: int = 0
    ) -> int:
        at = _append(image, data)
        address = at + page * bool(flags & _WRITTEN) if flags else 0
        sections.append(_Section(names[name], type, flags, address, at, len(data), link, info, 8, entry))
        return at

    names = {x: named(x.encode()) for x in (".text", ".dynstr", ".dynsym", ".hash", ".dynamic", ".symtab")}
    hidden, exported = bytes(_SYMBOL.size) + symbols(False), symbols(True)
    count = len(exported) // _SYMBOL.size
    text = _Section(names[".text"], _BITS, _LOADED | _CODE, first, first, len(image) - first)
    sections = [_Section(*[0] * 10), text]
    at_strings = add(".dynstr", _STRINGS, _LOADED, bytes(strings))
    at_symbols = add(".dynsym", _DYNAMIC_SYMBOLS, _LOADED, bytes(_SYMBOL.size) + exported, 2, 1, _SYMBOL.size)
    one_bucket = struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count))
    at_hash = add(".hash", _HASH, _LOADED, one_bucket, 3, 0, 4)
    tags = struct.pack(
        "<12Q", 4, at_hash, 5, at_strings, 6, at_symbols, 10, len(strings), 11, _SYMBOL.size, 0, 0
    )
    at_tags = add(".dynamic", _DYNAMIC, _LOADED | _WRITTEN, tags, 2, 0, 16)
    add(".symtab", _SYMBOLS, 0, hidden + exported, 2, len(hidden) // _SYMBOL.size, _SYMBOL.size)
    at_sections = _append(image, b"".join(_SECTION.pack(*x) for x in sections))
    dynamic = at_tags, at_tags + page, at_tags + page, len(tags), len(tags)
    sizes = _HEADER.size, _SEGMENT.size, _SEGMENTS, _SECTION.size, len(sections)
    image[:first] = (
        _HEADER.pack(b"\x7fELF\2\1\1", 3, machine, 1, 0, _HEADER.size, at_sections, 0, *sizes, 2)
        + _SEGMENT.pack(1, 5, 0, 0, 0, at_tags, at_tags, page)  # Loaded, to read and to run.
        + _SEGMENT.pack(1, 6, *dynamic, page)  # Loaded, to read and to write.
        + _SEGMENT.pack(2, 6, *dynamic, 8)
        + _SEGMENT.pack(0x6474E551, 6, 0, 0, 0, 0, 0, 0)  # The stack need not be executable.
    )
    return bytes(image)
