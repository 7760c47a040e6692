"""The stored tokens of a layer as a PyTorch dataset, for training sparse autoencoders."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import xarray as xr
from torch.utils.data import IterableDataset, get_worker_info

from streambank.analysis.sites import with_trial_dim
from streambank.errors import StreambankError
from streambank.store.datasets import open_store
from streambank.store.files import Location
from streambank.store.padded import PackedTokens


class TokenDataset(IterableDataset[torch.Tensor]):
    """Shuffled (batch_size, hidden) float32 batches. An epoch has each token of the trials once, and no padding.

    Chunks are read in random order into a buffer of about `buffer_bytes`, which is shuffled; the next buffer is read
    meanwhile. `skip` leaves out each prompt's first tokens. A DataLoader's workers share out the chunks.
    """

    def __init__(
        self,
        data: xr.Dataset | Location,
        layer: int | str,
        *,
        batch_size: int = 4096,
        skip: int = 0,
        seed: int = 0,
        buffer_bytes: int = 1 << 29,
    ) -> None:
        if batch_size < 1 or skip < 0:
            raise StreambankError("batch_size must be 1 or more, and skip 0 or more.")
        self.source = PackedTokens.of(with_trial_dim(data) if isinstance(data, xr.Dataset) else open_store(data))
        self.layer, self.batch_size, self.seed, self.epoch = self.source.label(layer), batch_size, seed, 0
        counts = np.maximum(self.source.lengths - skip, 0)
        packed = np.sort(
            np.arange(counts.sum()) + np.repeat(self.source.starts + skip - (np.cumsum(counts) - counts), counts)
        )
        rows = self.source.arrays["embed"].spec.chunks[0]
        self.chunks = np.split(packed, np.flatnonzero(np.diff(packed // rows)) + 1)
        self.per_buffer = max(1, buffer_bytes // (4 * rows * self.source.width))
        self.n_tokens = len(packed)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next order. Without DataLoader workers, each pass moves on to a new one by itself."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[torch.Tensor]:
        epoch, worker = self.epoch, get_worker_info()
        self.epoch += 1
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.chunks))
        order = order[worker.id :: worker.num_workers] if worker else order
        parts = [order[at : at + self.per_buffer] for at in range(0, len(order), self.per_buffer)]

        def read(part: np.ndarray) -> np.ndarray:
            packed = np.concatenate([self.chunks[i] for i in part])
            return self.source.read(self.layer, np.random.default_rng([self.seed, epoch, part[0]]).permutation(packed))

        left = np.empty((0, self.source.width), np.float32)
        with ThreadPoolExecutor(1) as pool:
            coming = [pool.submit(read, part) for part in parts[:1]]
            for i in range(len(parts)):
                values = coming.pop().result()
                coming = [pool.submit(read, part) for part in parts[i + 1 : i + 2]]
                need = self.batch_size - len(left)
                left, values = np.concatenate([left, values[:need]]), values[need:]
                while len(left) == self.batch_size:
                    yield torch.from_numpy(left)
                    left, values = values[: self.batch_size].copy(), values[self.batch_size :]
        if len(left):
            yield torch.from_numpy(left)
