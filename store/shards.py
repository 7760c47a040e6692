"""The bytes of a Zarr v3 shard: checksummed chunks, then our seal, then the index."""

import hashlib
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from google_crc32c import value as crc32c
from numcodecs import Blosc, VLenUTF8

Index = tuple[int, ...]
ABSENT = 2**64 - 1
LEVEL, BLOCK_BYTES = 1, 1 << 16
_SEAL = struct.Struct("<16sQ")
_CRC_RESIDUE = 0x48674BC7


class Fill(NamedTuple):
    """Which append wrote a shard (0 is the first call), and how many of its rows hold data, if it can gain more.

    A shard may replace one with a lesser fill, and never one with a greater.
    """

    append: int = 0
    rows: int = 0

    @property
    def packed(self) -> int:
        return self.append << 32 | self.rows

    @classmethod
    def unpack(cls, packed: int) -> "Fill":
        return cls(*divmod(packed, 1 << 32))


class Receipt(NamedTuple):
    """What a completion record says of one shard."""

    size: int
    checksum: str
    packed_fill: int

    @property
    def fill(self) -> Fill:
        return Fill.unpack(self.packed_fill)


def fill_value(dtype: np.dtype) -> Any:
    """What stands where there is no value."""
    return {"O": "", "f": np.nan, "b": False, "i": -1, "u": 0}[dtype.kind]


@dataclass(frozen=True)
class ArraySpec:
    """One array's geometry. `dtype` is a NumPy name, or "string"."""

    dims: Sequence[str]
    shape: Sequence[int]
    dtype: str
    chunks: Sequence[int]
    shards: Sequence[int]

    @property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(object if self.dtype == "string" else self.dtype)

    @property
    def fill(self) -> Any:
        return fill_value(self.numpy_dtype)

    @property
    def grid(self) -> Index:
        """Chunks per shard, along each axis."""
        return tuple(shard // chunk for shard, chunk in zip(self.shards, self.chunks))

    @property
    def tail_bytes(self) -> int:
        return _SEAL.size + 16 * math.prod(self.grid) + 4

    def shard_indices(self) -> Iterator[Index]:
        return product(*(range(-(-size // shard)) for size, shard in zip(self.shape, self.shards)))

    def region(self, shard: Index) -> tuple[slice, ...]:
        return tuple(slice(i * step, min((i + 1) * step, n)) for i, step, n in zip(shard, self.shards, self.shape))

    def blank(self, shape: Sequence[int]) -> np.ndarray:
        return np.full(shape, self.fill, self.numpy_dtype)


def shard_key(name: str, shard: Index) -> str:
    return f"{name}/c/{'/'.join(map(str, shard))}"


def array_name(key: str) -> str:
    """The array that a shard's key belongs to."""
    return key.rpartition("/c/")[0]


def _with_crc(data: bytes) -> bytes:
    return data + crc32c(data).to_bytes(4, "little")


def intact(data: bytes) -> bool:
    """Whether bytes end in their own CRC-32C, which makes the CRC of the whole a constant."""
    return len(data) > 4 and crc32c(data) == _CRC_RESIDUE


def encode_chunk(spec: ArraySpec, values: np.ndarray) -> bytes:
    """Compress one chunk, padding it with the fill value if it is short."""
    if values.shape != tuple(spec.chunks):
        padded = spec.blank(spec.chunks)
        padded[tuple(map(slice, values.shape))] = values
        values = padded
    values = np.ascontiguousarray(values, spec.numpy_dtype)
    raw = VLenUTF8().encode(values.ravel()) if spec.dtype == "string" else values
    return _with_crc(Blosc("lz4", LEVEL, Blosc.BITSHUFFLE, BLOCK_BYTES).encode(raw))


def decode_chunk(spec: ArraySpec, data: bytes, out: np.ndarray | None = None) -> np.ndarray:
    body = memoryview(data)[:-4]
    if spec.dtype == "string":
        return VLenUTF8().decode(Blosc().decode(body)).reshape(spec.chunks)
    out = np.empty(spec.chunks, spec.numpy_dtype) if out is None else out
    Blosc().decode(body, out)
    return out


def split_chunks(spec: ArraySpec, values: np.ndarray) -> dict[Index, np.ndarray]:
    """Views of each chunk of a block that starts at a chunk's corner."""
    counts = [-(-size // chunk) for size, chunk in zip(values.shape, spec.chunks)]
    return {
        at: values[tuple(slice(i * chunk, (i + 1) * chunk) for i, chunk in zip(at, spec.chunks))]
        for at in product(*map(range, counts))
    }


def encode_chunks(spec: ArraySpec, values: np.ndarray) -> dict[Index, bytes]:
    return {at: encode_chunk(spec, chunk) for at, chunk in split_chunks(spec, values).items()}


class Tail(NamedTuple):
    """The end of a shard."""

    checksum: str
    packed_fill: int
    extents: np.ndarray  # (*grid, 2): each chunk's offset and length


def _checksum(salt: str, packed_fill: int, index: bytes, crcs: Sequence[bytes]) -> bytes:
    return hashlib.blake2b(b"".join([f"{salt}:{packed_fill}".encode(), index, *crcs]), digest_size=16).digest()


def pack(
    spec: ArraySpec, chunks: Mapping[Index, bytes], salt: str, packed_fill: int = 0
) -> tuple[list[bytes], Receipt]:
    """A shard's parts, in order. `salt` ties it to one place in one store."""
    extents = np.full((*spec.grid, 2), ABSENT, "<u8")
    parts, offset = [], 0
    for at in sorted(chunks):
        extents[at] = offset, len(chunks[at])
        parts.append(chunks[at])
        offset += len(chunks[at])
    index = _with_crc(extents.tobytes())
    checksum = _checksum(salt, packed_fill, index, [part[-4:] for part in parts])
    receipt = Receipt(offset + spec.tail_bytes, checksum.hex(), packed_fill)
    return [*parts, _SEAL.pack(checksum, packed_fill), index], receipt


def parse_tail(spec: ArraySpec, data: bytes) -> Tail | None:
    """None if the bytes are not a whole tail."""
    if len(data) != spec.tail_bytes or not intact(data[_SEAL.size :]):
        return None
    checksum, packed_fill = _SEAL.unpack_from(data)
    return Tail(checksum.hex(), packed_fill, np.frombuffer(data[_SEAL.size : -4], "<u8").reshape(*spec.grid, 2))


def audit(spec: ArraySpec, data: bytes, salt: str) -> Tail | None:
    """The tail of a whole shard in which every byte checks out, else None."""
    tail = parse_tail(spec, data[-spec.tail_bytes :])
    if tail is None:
        return None
    crcs, size = [], spec.tail_bytes
    for offset, length in tail.extents.reshape(-1, 2).tolist():
        if offset != ABSENT:
            chunk = data[offset : offset + length]
            if not intact(chunk):
                return None
            crcs.append(chunk[-4:])
            size += length
    found = _checksum(salt, tail.packed_fill, data[_SEAL.size - spec.tail_bytes :], crcs)
    return tail if size == len(data) and found.hex() == tail.checksum else None
