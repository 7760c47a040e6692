"""Matrices in blocks of rows: in memory, on a GPU, or spilled to a temporary folder."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

SPILL_BYTES = 1 << 30
BLOCK_BYTES = 64 << 20


class Device:
    """Where the costly algebra runs: NumPy, or torch on the named device. The solvers are the same for both."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        self.xp: Any = np
        if name:
            import torch

            self.xp = torch

    def put(self, values: np.ndarray, dtype: Any) -> Any:
        values = np.asarray(values, dtype)
        return self.xp.as_tensor(np.array(values, order="C"), device=self.name) if self.name else values

    def get(self, values: Any) -> np.ndarray:
        return values.cpu().numpy() if self.name else values


def row_blocks(rows: int, width: int) -> list[slice]:
    """One block if the matrix may stay in memory; else blocks to spill."""
    step = rows if 4 * rows * width <= SPILL_BYTES else max(1, BLOCK_BYTES // (4 * width))
    return [slice(at, min(at + step, rows)) for at in range(0, rows, max(step, 1))]


class Matrix:
    def __init__(self, blocks: Iterable[Any], spill: bool) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="streambank-") if spill else None
        self.blocks: list[tuple[slice, Any]] = []
        self.rows = self.width = 0
        for block in blocks:
            rows = slice(self.rows, self.rows + len(block))
            self.rows, self.width = rows.stop, block.shape[1]
            if self.folder:
                np.save(path := f"{self.folder.name}/{len(self.blocks)}.npy", block)
                block = path
            self.blocks.append((rows, block))

    def __iter__(self) -> Iterator[tuple[slice, Any]]:
        for rows, block in self.blocks:
            yield rows, np.load(block, mmap_mode="r") if self.folder else block

    def take(self, wanted: np.ndarray) -> Iterator[np.ndarray]:
        """Copies of these rows, which are in order, a block at a time."""
        for rows, block in self:
            start, stop = np.searchsorted(wanted, [rows.start, rows.stop])
            if stop > start:
                yield np.asarray(block[wanted[start:stop] - rows.start])

    def row_norms(self) -> np.ndarray:
        return np.sqrt(np.concatenate([np.einsum("ij,ij->i", block, block) for _, block in self]))

    def close(self) -> None:
        if self.folder:
            self.folder.cleanup()
