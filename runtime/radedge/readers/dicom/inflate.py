"""Random access to a deflated data set, without holding it in memory."""

from __future__ import annotations

import io
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_BLOCK = 2 << 20  # a saved state takes about 50 kB; a read inflates at most two spare blocks
_CHUNK = 16 << 10


class Deflated:
    """The raw deflate stream at ``start`` of a file. The inflater's state is saved at each block."""

    def __init__(self, path: Path, start: int) -> None:
        self._path = path
        self._states = {0: (start, zlib.decompressobj(-zlib.MAX_WBITS))}

    def open(self) -> BinaryIO:
        return io.BufferedReader(_View(self))

    def block(self, index: int) -> bytes:
        for earlier in range(len(self._states) - 1, index):
            if len(self._inflate(earlier)) < _BLOCK:
                return b""
        return self._inflate(index)

    def _inflate(self, index: int) -> bytes:
        position, saved = self._states[index]
        inflater = saved.copy()
        block = bytearray()
        with self._path.open("rb") as file:
            file.seek(position)
            while len(block) < _BLOCK and not inflater.eof:
                chunk = inflater.unconsumed_tail or file.read(_CHUNK)
                block += inflater.decompress(chunk, _BLOCK - len(block))
                if not chunk:
                    break
            if len(block) == _BLOCK:
                self._states.setdefault(index + 1, (file.tell(), inflater))
        return bytes(block)


class _View(io.RawIOBase):
    def __init__(self, deflated: Deflated) -> None:
        self._deflated = deflated
        self._position = 0
        self._index, self._block = -1, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position}[whence]
        return self._position

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        index, start = divmod(self._position, _BLOCK)
        if index != self._index:
            self._index, self._block = index, self._deflated.block(index)
        target = memoryview(buffer)
        data = self._block[start : start + len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)
