"""Many penalised linear models at once, by preconditioned conjugate gradients.

Column c minimises  sum_i weight[i, c] * loss(f[i, c], y[i, c]) + penalty[c] / 2 * |w|^2,  with f = Z w + F beta.
The columns of F are not penalised. Arrays are (row, column, output): one output, or one for each of many classes.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from streambank.analysis.probing.designs import Design

MOST_STEPS = 1000


class Slope(NamedTuple):
    """A loss's derivatives at some predictions."""

    first: np.ndarray
    second: np.ndarray  # the Hessian's diagonal
    chances: np.ndarray | None = None  # class probabilities, which give a softmax's whole Hessian

    def along(self, direction: np.ndarray) -> np.ndarray:
        """(row, column): the second derivative in a direction."""
        if self.chances is None:
            return (self.second * direction * direction)[..., 0]
        centred = direction - (self.chances * direction).sum(-1, keepdims=True)
        return (self.chances * centred * centred).sum(-1)


Loss = Callable[[np.ndarray, np.ndarray], Slope]


def squared(f: np.ndarray, y: np.ndarray) -> Slope:
    return Slope(f - y, np.ones_like(f))


def chances(f: np.ndarray) -> np.ndarray:
    """The sigmoid of one output, or the softmax of several."""
    if f.shape[-1] == 1:
        return 1 / (1 + np.exp(-f.clip(-60, 60)))
    grown = np.exp((f - f.max(-1, keepdims=True)).clip(min=-60))
    return grown / grown.sum(-1, keepdims=True)


def logistic(f: np.ndarray, y: np.ndarray) -> Slope:
    p = chances(f)
    return Slope(p - y, p * (1 - p), p if f.shape[-1] > 1 else None)


@dataclass(frozen=True)
class Columns:
    """What differs between the models. `free` says which columns of F each may use."""

    y: np.ndarray
    weight: np.ndarray
    penalty: np.ndarray  # (1, column, 1)
    free: np.ndarray

    def __getitem__(self, kept: np.ndarray) -> "Columns":
        return Columns(*(getattr(self, each.name)[:, kept] for each in fields(self)))


@dataclass(frozen=True)
class Point:
    """Parameters or a direction, with the predictions that they make: Z w, and Z w + F beta."""

    theta: np.ndarray
    beta: np.ndarray
    zw: np.ndarray
    f: np.ndarray

    def __getitem__(self, kept: np.ndarray) -> "Point":
        return Point(*(part[:, kept] for part in vars(self).values()))

    def plus(self, size: np.ndarray, other: "Point") -> "Point":
        return Point(*(mine + size * theirs for mine, theirs in zip(vars(self).values(), vars(other).values())))


def flat(operation: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """A matrix operation on (row, column, output)."""
    out = operation(values.reshape(len(values), values.shape[1] * values.shape[2]))
    return out.reshape(len(out), *values.shape[1:])


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ick,ick->c", a, b)[None, :, None]


def point(design: Design, fixed: np.ndarray, theta: np.ndarray, beta: np.ndarray) -> Point:
    zw = flat(design.forward, theta)
    return Point(theta, beta, zw, zw + flat(fixed.__matmul__, beta))


def minimise(
    design: Design, fixed: np.ndarray, loss: Loss, columns: Columns, start: Point | None, tolerance: float
) -> tuple[Point, np.ndarray]:
    """The minima, and whether each was reached: its squared error in w is about `tolerance` times |w|^2."""
    fixed, count = fixed.astype(design.dtype), columns.y.shape[1]
    columns = Columns(*(np.asarray(part, design.dtype) for part in vars(columns).values()))
    if start is None:
        zero = np.zeros_like(columns.y)
        start = Point(np.zeros_like(flat(design.pull, zero)), flat(fixed.T.__matmul__, zero), zero, zero)
    best, now = Point(*(part.copy() for part in vars(start).values())), start
    active, converged = np.arange(count), np.zeros(count, bool)
    slope = loss(now.f, columns.y)
    last: tuple[Point, Point, np.ndarray] | None = None  # the direction, the preconditioned gradient, and its size
    for step in range(MOST_STEPS + 1):
        residual = slope.first * columns.weight
        gradient = flat(design.pull, residual) + columns.penalty * now.theta
        free_gradient = flat(fixed.T.__matmul__, residual) * columns.free
        curvature = (_dot(slope.second, np.broadcast_to(columns.weight, residual.shape)) / residual[:, 0].size).clip(
            1e-12
        )
        scaled = point(
            design, fixed, _precondition(design, gradient, curvature, columns.penalty), free_gradient / curvature
        )

        def gradient_dot(other: Point, g: np.ndarray = gradient, free: np.ndarray = free_gradient) -> np.ndarray:
            return _dot(g, design.pair(other.theta, other.zw)) + _dot(free, other.beta)

        size = gradient_dot(scaled)
        scale = columns.penalty * _dot(now.theta, design.pair(now.theta, now.zw))
        done = (size <= tolerance * scale + 1e-12 * design.trials).ravel()
        direction = scaled
        if last is not None:  # Polak-Ribiere, restarted wherever it would not descend
            mix = ((size - gradient_dot(last[1])) / last[2]).clip(min=0)
            direction = scaled.plus(np.where(size + mix * gradient_dot(last[0]) > 0, mix, 0), last[0])
        fall = gradient_dot(direction)
        if done.any() or step == MOST_STEPS:
            converged[active[done]] = True
            for whole, part in zip(vars(best).values(), vars(now).values()):
                whole[:, active] = part
            if done.all() or step == MOST_STEPS:
                break
            going = ~done
            active, columns, now, size, fall = active[going], columns[going], now[going], size[:, going], fall[:, going]
            direction, scaled = direction[going], scaled[going]
            slope = Slope(*(None if part is None else part[:, going] for part in slope))  # type: ignore[arg-type]
        length, slope = _line_search(design, loss, columns, now, direction, slope, fall)
        now, last = now.plus(-length, direction), (direction, scaled, size)
    return best, converged


def _precondition(design: Design, gradient: np.ndarray, curvature: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Divide by curvature * Z'Z + penalty, exactly along the basis, and by one number elsewhere."""
    basis = design.basis
    rest = 0 if basis.rest is None else 1 / (curvature * basis.rest + penalty)
    gain = 1 / (curvature * basis.values[:, None, None].astype(design.dtype) + penalty) - rest
    along = flat(lambda g: design.times(basis.read.T, g), gradient) * gain
    return flat(lambda c: design.times(basis.write, c), along) + rest * gradient


def _line_search(
    design: Design, loss: Loss, columns: Columns, now: Point, direction: Point, slope: Slope, fall: np.ndarray
) -> tuple[np.ndarray, Slope]:
    """How far to go against `direction`: Newton's method on the derivative, kept inside a bracket."""
    paired = design.pair(direction.theta, direction.zw)
    lean, bend = columns.penalty * _dot(now.theta, paired), columns.penalty * _dot(direction.theta, paired)
    weighted = direction.f * columns.weight
    length, low, high, falling = np.zeros_like(fall), np.zeros_like(fall), np.full_like(fall, np.inf), fall
    reach = 20 / np.abs(direction.f).max((0, 2), keepdims=True).clip(min=1e-30) if loss is logistic else np.inf
    near = np.zeros(fall.shape, bool)  # such a column stays put, so that it does not depend on the others
    for _ in range(12):
        second = _dot(slope.along(direction.f)[..., None], columns.weight) + bend
        guess = length + np.minimum(falling / second.clip(min=1e-30), reach + length)
        length = np.where(near, length, np.where((guess >= low) & (guess <= high), guess, (low + high) / 2))
        slope = loss(now.f - length * direction.f, columns.y)
        falling = _dot(slope.first, weighted) + lean - length * bend
        near = np.abs(falling) <= 0.1 * fall
        if near.all():
            break
        low, high = np.where(falling > 0, length, low), np.where(falling > 0, high, length)
    return length, slope
