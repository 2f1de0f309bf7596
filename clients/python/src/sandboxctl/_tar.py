"""The part of the GNU tar format that a daemon sends and accepts: files, directories and symbolic links.

`tarfile` spends several times longer on a header than the kernel does on a small file, and acts on many kinds of header
that a sandbox must not be able to send.
"""

import struct
import zlib
from typing import NamedTuple

BLOCK_BYTES = 512
FILE = b"0"
SYMLINK = b"2"
DIRECTORY = b"5"
LONG_LINK = b"K"
LONG_NAME = b"L"
END = bytes(2 * BLOCK_BYTES)

_NAME_BYTES = 100
# The name, mode, owner and group, size, modification time, checksum, type, link target and magic.
_HEADER = struct.Struct("100s8s16s12s12s8sc100s8s247x")
_CHECKSUM = slice(148, 156)
_ROOT_IDS = b"0000000\0" * 2
_MAGIC = b"ustar  \0"
_MAX_OCTAL = 8**11 - 1


class Header(NamedTuple):
    kind: bytes
    name: bytes
    mode: int
    size: int
    mtime: int
    link: bytes


def encode(kind: bytes, name: bytes, mode: int, size: int = 0, mtime: int = 0, link: bytes = b"") -> bytes:
    """Returns the blocks that precede an entry's content."""
    blocks = b""
    if len(link) >= _NAME_BYTES:
        blocks += _long_text(LONG_LINK, link)
    if len(name) >= _NAME_BYTES:
        blocks += _long_text(LONG_NAME, name)
    header = _HEADER.pack(
        name, b"%07o" % mode, _ROOT_IDS, _encode_number(size), _encode_number(mtime), b" " * 8, kind, link, _MAGIC
    )
    return b"".join([blocks, header[: _CHECKSUM.start], b"%06o\0 " % _checksum(header), header[_CHECKSUM.stop :]])


def decode(data: bytes, offset: int) -> Header:
    """Parses the block at `offset`. Raises ValueError if a number in it is invalid."""
    name, mode, _, size, mtime, _, kind, link, _ = _HEADER.unpack_from(data, offset)
    return Header(
        kind, until_nul(name), _decode_number(mode), _decode_number(size), _decode_number(mtime), until_nul(link)
    )


def padding(size: int) -> int:
    """The number of zero bytes that follow content of this size."""
    return -size % BLOCK_BYTES


def until_nul(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _long_text(kind: bytes, text: bytes) -> bytes:
    content = text + b"\0"
    return encode(kind, b"././@LongLink", 0o644, len(content)) + content + bytes(padding(len(content)))


def _checksum(header: bytes) -> int:
    """The sum of the bytes. Adler-32 computes that in C, plus 1 and modulo 65,521, which half a block cannot reach."""
    half = BLOCK_BYTES // 2
    return (zlib.adler32(header[:half]) & 0xFFFF) + (zlib.adler32(header[half:]) & 0xFFFF) - 2


def _encode_number(number: int) -> bytes:
    if number > _MAX_OCTAL:
        return b"\x80" + number.to_bytes(11, "big")
    return b"%011o" % max(number, 0)


def _decode_number(field: bytes) -> int:
    if field[0] & 0x80:
        return int.from_bytes(field[1:], "big")
    number = int(field.rstrip(b"\0 ") or b"0", 8)
    if number < 0:
        raise ValueError("a header has a negative number")
    return number
