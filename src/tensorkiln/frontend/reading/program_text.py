"""Reads a program's text a block at a time, however it was saved, and sets its weights aside.

Weights are printed in hexadecimal. Decoded as they arrive, they take a third of the memory that MLIR's
parser would need, and a tenth of its time. A resource's name stays behind in the place of each.
"""

from __future__ import annotations

import binascii
import codecs
import itertools
import re
from collections.abc import Iterable, Iterator

from tensorkiln.base.errors import CompileError
from tensorkiln.base.text import wide_encoding

Weights = dict[str, memoryview]  # The bytes of large constants, by the name of their resource.

ALIGNMENT_BYTES = 4  # What comes before the data of a resource.

_FEWEST_DIGITS = 8192
_LONG_NUMBER = re.compile(rb'"0x(?=[0-9A-Fa-f]{%d})' % _FEWEST_DIGITS)
_BEFORE_CONSTANT = re.compile(rb'(?:stablehlo\.constant|"stablehlo\.constant"\(\) <?\{value =) dense<\Z')
_BEFORE_RESOURCE = re.compile(rb"[\s{,]([A-Za-z_][\w.$]*): \Z")
_CONTEXT_BYTES = 512
_SAMPLE_BYTES = 256
_OTHER_FILES = {
    b"PK": "a ZIP archive but no whole .pt2 file: perhaps a compiled .kiln file, or a PyTorch checkpoint",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\x93NUMPY": "a NumPy array",
    b"\x80": "a Python pickle",
}


def read_text(start: bytes, rest: Iterable[bytes], name: str) -> tuple[bytes, Weights]:
    """The text comes back as UTF-8, with every line where it was."""
    blocks: Iterable[bytes] = itertools.chain([start], rest)
    if encoding := wide_encoding(start):
        blocks = (text.encode() for text in codecs.iterdecode(blocks, encoding))
    try:
        text, weights = _set_weights_aside(_without_nul(blocks))
    except binascii.Error:
        raise CompileError(
            f"{name} is damaged or truncated: a constant is not hexadecimal to its end"
        ) from None
    except UnicodeError:
        guess = next(
            (f" (it is {what})" for mark, what in _OTHER_FILES.items() if start.startswith(mark)), ""
        )
        raise CompileError(
            f"{name} is not MLIR or HLO text, MLIR bytecode, ONNX or an export{guess}"
        ) from None
    while text.startswith(codecs.BOM_UTF8):
        text = text.removeprefix(codecs.BOM_UTF8)
    if not text or text.isspace():
        raise CompileError(f"{name} is empty")
    try:
        text.isascii() or text.decode()
    except UnicodeError:  # Only names and comments can be affected.
        text = text.decode("cp1252", errors="replace").encode()
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text, weights


def _without_nul(blocks: Iterable[bytes]) -> Iterator[bytes]:
    for block in blocks:
        if b"\0" in block:
            raise UnicodeError
        yield block


def _set_weights_aside(blocks: Iterator[bytes]) -> tuple[bytes, Weights]:
    text = bytearray()
    weights: Weights = {}
    alike: dict[tuple[int, bytes], list[tuple[str, bytearray]]] = {}

    def name_for(data: bytearray) -> str:
        """A weight that is printed twice is kept once."""
        candidates = alike.setdefault((len(data), bytes(data[:: len(data) // _SAMPLE_BYTES | 1])), [])
        known = next((name for name, other in candidates if other == data), None)
        if known is None:
            candidates.append((known := f"tensorkiln.weight{len(weights)}", data))
            weights[known] = memoryview(data)
        return known

    searched = 0
    for block in blocks:
        text += block
        while found := _LONG_NUMBER.search(text, searched):
            at = found.start()
            before, searched = bytes(text[max(at - _CONTEXT_BYTES, 0) : at]), found.end()
            resource = _BEFORE_RESOURCE.search(before)
            if not resource and not _BEFORE_CONSTANT.search(before):
                continue
            data, after = _decode(bytes(text[searched:]), blocks)
            if resource:
                weights[resource[1].decode()] = memoryview(data)[ALIGNMENT_BYTES:]
                text[at:] = b'"0x0100000000"'  # MLIR cannot write an empty one as bytecode.
            else:
                text[at - 1 :] = b"_resource<" + name_for(data).encode()
            searched = len(text)
            text += after
        searched = max(searched, len(text) - _FEWEST_DIGITS - len(b'"0x'))
    return bytes(text), weights


def _decode(start: bytes, blocks: Iterator[bytes]) -> tuple[bytearray, bytes]:
    """The data up to the closing quote, and what follows that in its block."""
    data, odd = bytearray(), b""
    for block in itertools.chain([start], blocks):
        digits, quote, after = (odd + block).partition(b'"')
        even = len(digits) & ~1
        data += binascii.unhexlify(memoryview(digits)[:even])
        odd = digits[even:]
        if quote and odd:
            break
        if quote:
            return data, after
    raise binascii.Error
