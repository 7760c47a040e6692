"""A training fold's standardised features Z, in the form that is cheaper to solve with.

A linear model's parameters `theta` are its weights w in the primal form, and one number per trial, with
w = Z'theta, in the dual form. Both forms offer the same operations, so each solver is written once. All targets,
penalties, partitions and shuffles share a design, and so its Gram matrix.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from streambank.analysis.probing.matrices import Device, Matrix

MOST_DUAL_TRIALS = 16_000
COSTLY_TRIALS = 500  # with fewer, a factorisation is quick, and the errors' curve differs more from fold to fold


class Basis(NamedTuple):
    """Leading eigenvectors of Z'Z: a gradient's coordinates are `read.T @ g`, and `write` turns them into theta."""

    read: Any
    write: Any
    values: np.ndarray
    rest: float | None  # the size of the eigenvalues left out; None if there are none


class Smoother(NamedTuple):
    """Ridge at one penalty: its parameters and residuals, and blocks of the matrix that gives the residuals."""

    theta: np.ndarray
    residual: np.ndarray
    blocks: Callable[[np.ndarray], np.ndarray]  # (group, size) rows to (group, size, size)


def is_dual(trials: int, width: int) -> bool:
    return trials <= min(1.5 * width, MOST_DUAL_TRIALS)


def make_design(raw: Matrix, train: np.ndarray, penalty: float, device: Device, precise: bool = False) -> "Design":
    """float32 serves when its rounding, which grows with the Gram matrix, is small beside the least penalty."""
    dual, size = is_dual(len(train), raw.width), len(train) * raw.width
    rough = not precise and size > 1 << 18 and penalty >= 2e-8 * size * (1 if dual else raw.width / len(train))
    return (Dual if dual else Primal)(raw, train, np.dtype(np.float32 if rough else np.float64), device)


class Design:
    _basis: Basis | None = None
    is_costly = False  # each penalty of a ridge fit takes long

    def __init__(self, raw: Matrix, train: np.ndarray, dtype: np.dtype, device: Device) -> None:
        self.raw, self.dtype, self.device, self.trials = raw, dtype, device, len(train)
        blocks = list(raw.take(train)) if len(raw.blocks) == 1 else None
        self.mean: Any = sum(block.sum(0, dtype=np.float64) for block in blocks or raw.take(train)) / len(train)
        self.scale = np.ones(raw.width)
        blocks = blocks and [self._centre(block) for block in blocks]
        centred = blocks or map(self._centre, raw.take(train))
        spread = np.sqrt(sum(np.einsum("ij,ij->j", block, block).astype(np.float64) for block in centred) / len(train))
        # A feature that varies by no more than float32's rounding is constant, and gets no weight.
        self.scale = np.divide(1, spread, out=np.zeros(raw.width), where=spread > 5e-7 * np.abs(self.mean))
        scaled = (self._scale(block) for block in blocks or map(self._centre, raw.take(train)))
        self.z = Matrix(scaled, spill=raw.folder is not None and not device.name)

    def _centre(self, block: np.ndarray) -> np.ndarray:
        block = block.astype(np.result_type(block, self.dtype), copy=False)
        block -= self.mean.astype(block.dtype)
        return block

    def _scale(self, block: np.ndarray) -> Any:
        block *= self.scale.astype(block.dtype)
        return self.put(block)

    def put(self, values: np.ndarray) -> Any:
        return self.device.put(values, self.dtype)

    def times(self, matrix: Any, values: np.ndarray) -> np.ndarray:
        return self.device.get(matrix @ self.put(values))

    def _transposed_times(self, values: np.ndarray) -> np.ndarray:
        return sum(self.times(block.T, values[rows]) for rows, block in self.z)  # type: ignore[return-value]

    def predict(self, theta: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Z w for other rows of the raw matrix."""
        weights = self.put(self.weights(theta))
        return np.vstack([self.device.get(self._scale(self._centre(block)) @ weights) for block in self.raw.take(rows)])

    def weights(self, theta: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def forward(self, theta: np.ndarray) -> np.ndarray:
        """Z w on the training trials."""
        raise NotImplementedError

    def pull(self, residual: np.ndarray) -> np.ndarray:
        """Z'residual, as a theta."""
        raise NotImplementedError

    def pair(self, theta: np.ndarray, forward: np.ndarray) -> np.ndarray:
        """What another theta is multiplied by, and summed, to give the inner product of their weights."""
        raise NotImplementedError

    @property
    def basis(self) -> Basis:
        # Not functools.cached_property: before Python 3.12 its lock lets only one thread work at a time.
        self._basis = self._basis or self._find_basis()
        return self._basis

    def _find_basis(self) -> Basis:
        raise NotImplementedError

    def smoother(self, values: np.ndarray) -> Callable[[float], Smoother]:
        """Ridge of these columns, by penalty. Each result holds until the next is asked for."""
        raise NotImplementedError

    def can_leave_out(self, largest_group: int) -> bool:
        return True


class Primal(Design):
    def weights(self, theta: np.ndarray) -> np.ndarray:
        return theta

    def forward(self, theta: np.ndarray) -> np.ndarray:
        return np.vstack([self.times(block, theta) for _, block in self.z])

    def pull(self, residual: np.ndarray) -> np.ndarray:
        return self._transposed_times(residual)

    def pair(self, theta: np.ndarray, forward: np.ndarray) -> np.ndarray:
        return theta

    def _find_basis(self) -> Basis:
        gram = np.zeros((self.z.width,) * 2)
        for _, block in self.z:
            gram += self.device.get(block.T @ block)
        values, vectors = map(self.device.get, self.device.xp.linalg.eigh(self.device.put(gram, np.float64)))
        vectors = self.put(vectors)
        return Basis(vectors, vectors, values.clip(min=0), None)

    def can_leave_out(self, largest_group: int) -> bool:
        return len(self.z.blocks) == 1 and largest_group <= 256

    def smoother(self, values: np.ndarray) -> Callable[[float], Smoother]:
        coordinates = self.times(self.basis.read.T, self.pull(values))
        rotated = cache(lambda: self.z.blocks[0][1] @ self.basis.write)

        def at(penalty: float) -> Smoother:
            shrink = 1 / (self.basis.values + penalty)

            def blocks(rows: np.ndarray) -> np.ndarray:
                return np.eye(rows.shape[1]) - _gram_blocks(self, rotated(), rows, shrink)

            theta = self.times(self.basis.write, coordinates * shrink[:, None])
            return Smoother(theta, values - self.forward(theta), blocks)

        return at


class Dual(Design):
    def __init__(self, raw: Matrix, train: np.ndarray, dtype: np.dtype, device: Device) -> None:
        super().__init__(raw, train, dtype, device)
        blocks = [block for _, block in self.z]
        z = device.xp.concatenate(blocks) if len(blocks) > 1 else blocks[0]
        self.kernel, self.is_costly = z @ z.T, self.trials >= COSTLY_TRIALS

    def weights(self, theta: np.ndarray) -> np.ndarray:
        return self._transposed_times(theta)

    def forward(self, theta: np.ndarray) -> np.ndarray:
        return self.times(self.kernel, theta)

    def pull(self, residual: np.ndarray) -> np.ndarray:
        return residual

    def pair(self, theta: np.ndarray, forward: np.ndarray) -> np.ndarray:
        return forward

    def _find_basis(self) -> Basis:
        """From one step of subspace iteration on some of the kernel's columns: it only has to precondition."""
        columns = np.random.default_rng(0).permutation(self.trials)[:192]
        span = self.device.get(self.kernel[columns]).T
        for step in range(2):
            sizes, turn = np.linalg.eigh((wide := span.astype(np.float64)).T @ wide)
            kept = sizes > 1e-10 * sizes.max(initial=0)
            span = (wide @ (turn[:, kept] / np.sqrt(sizes[kept]))).astype(self.dtype)
            image = self.forward(span)
            span = span if step else image
        values, turn = np.linalg.eigh(span.T.astype(np.float64) @ image)
        kept = values > 1e-6 * values.max(initial=0)
        turn = (turn[:, kept] / np.sqrt(values[kept])).astype(self.dtype)
        return Basis(self.put(image @ turn), self.put(span @ turn), values[kept], float(min(values[kept], default=0)))

    def smoother(self, values: np.ndarray) -> Callable[[float], Smoother]:
        root = self.device.xp.zeros_like(self.kernel)

        def at(penalty: float) -> Smoother:
            inverse_cholesky(self.device.xp, self.kernel, penalty, root)
            theta = self.times(root.T, self.times(root, values)).astype(np.float64)
            return Smoother(theta, penalty * theta, lambda rows: penalty * _gram_blocks(self, root.T, rows, None))

        return at


def _gram_blocks(design: Design, matrix: Any, rows: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """For each group of rows of a matrix A, that block of A diag(weights) A'."""
    xp = design.device.xp
    if rows.shape[1] == 1:
        squares = xp.einsum("ij,ij->i", matrix, matrix) if weights is None else (matrix * matrix) @ design.put(weights)
        return design.device.get(squares)[rows][..., None].astype(np.float64)
    part = matrix[rows.ravel()].reshape(*rows.shape, -1)
    weighted = part if weights is None else part * design.put(weights)
    return design.device.get(weighted @ xp.swapaxes(part, 1, 2)).astype(np.float64)


def inverse_cholesky(xp: Any, matrix: Any, shift: float, out: Any) -> None:
    """Fill the lower triangle of `out` with W, where W'W is the inverse of matrix + shift * I.

    It is made of matrix products, which run near the machine's limit on any device and release Python's lock.
    """
    size = len(matrix)
    if size <= 48:
        shifted = matrix + shift * xp.eye(size, dtype=matrix.dtype, device=matrix.device)
        out[:] = xp.tril(xp.linalg.inv(xp.linalg.cholesky(shifted)))
        return
    step = 48 if size <= 240 else 240 if size <= 4000 else 960
    panels = [slice(at, min(at + step, size)) for at in range(0, size, step)]
    for i, rows in enumerate(panels):
        lower = xp.empty_like(matrix[rows, : rows.start])
        for columns in panels[:i]:
            lower[:, columns] = matrix[rows, : columns.stop] @ out[columns, : columns.stop].T
        inverse_cholesky(xp, matrix[rows, rows] - lower @ lower.T, shift, out[rows, rows])
        lower = -out[rows, rows] @ lower
        for columns in panels[:i]:
            out[rows, columns] = lower[:, columns.start :] @ out[columns.start : rows.start, columns]
