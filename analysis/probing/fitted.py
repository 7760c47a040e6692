"""A probe fitted on all trials of one site."""

import json
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from streambank.analysis.probing.cells import CellJob, read_sites, readable, score
from streambank.analysis.probing.matrices import Device, row_blocks
from streambank.analysis.probing.targets import read_target
from streambank.analysis.sites import Data, as_dataset, complete_trials, load, model_id, require_finite
from streambank.errors import StreambankError, listing


@dataclass(frozen=True)
class FitJob:
    """Gives weights (hidden, output) in raw activation units, the intercept, the penalty and convergence."""

    cell: CellJob
    method: str

    def __call__(self) -> dict[str, Any]:
        (problem,) = self.cell.problems
        with closing(read_sites([self.cell.site], self.cell.wanted)) as raw:
            if self.method == "mean_difference":
                rows = [np.flatnonzero(problem.targets[0].values[:, 0] == label) for label in (0, 1)]
                low, high = (
                    np.sum([b.sum(0, dtype=np.float64) for b in raw.take(each)], 0) / len(each) for each in rows
                )
                return {"weights": (high - low)[:, None], "intercept": np.atleast_1d((low - high) @ (low + high) / 2)}
            fitted = problem.fit(raw, -1, [False], Device(self.cell.device), shuffled=False)
            design, fit = fitted.design, fitted.fits[0]
            weights = design.weights(fit.theta[:, 0]) * design.scale[:, None]
            design.z.close()
        if not fit.converged.all():
            raise StreambankError("The probe did not converge. Use a larger penalty.")
        intercept = fit.beta[0, 0] * fitted.fixed[0, 0] - design.mean @ weights
        return {"weights": weights, "intercept": intercept, "penalty": float(fit.penalty[0])}


@dataclass(frozen=True, eq=False)
class Probe:
    """Outputs are `activations @ weights + intercept`: a value, or log-odds of the second class or of each class."""

    target: str
    classes: list[str] | None
    layer: Any
    position: Any
    method: str
    model_id: str | None
    built_from: str
    weights: np.ndarray
    intercept: np.ndarray
    penalty: float | None = None

    def _site(self, data: Data) -> xr.Dataset:
        """The probe's own site or, in data with one layer or one position, that one."""
        data = as_dataset(data)
        for dim, label in (("layer", self.layer), ("position", self.position)):
            if label in data[dim].values.tolist():
                data = data.sel({dim: [label]})
            elif data.sizes[dim] > 1:
                raise StreambankError(
                    f"These data lack the probe's {dim} {label!r}. Select one of: {listing(data[dim].values)}."
                )
        other = model_id(data)
        if data.sizes["hidden"] != len(self.weights) or (self.model_id and other and other != self.model_id):
            raise StreambankError("This probe was fitted on another model. Fit one on this model's activations.")
        return data

    def _outputs(self, data: xr.Dataset, wanted: np.ndarray) -> np.ndarray:
        values = data.resid.data[:, 0, 0]
        found = np.vstack([load(values[rows])[wanted[rows]] @ self.weights for rows in row_blocks(*values.shape)])
        require_finite(found, f"layer {self.layer}, position {self.position}")
        return found + self.intercept

    def predict(self, data: Data) -> xr.DataArray:
        """Per trial: the value, the second class's probability, or the likeliest class's number.

        A difference of means has no probabilities, and gives the projection, which is 0 midway between the classes.
        """
        data = self._site(data)
        found, wanted = np.full(data.sizes["trial"], np.nan), complete_trials(data)
        found[wanted] = readable(self.classes if self.method == "linear" else None, self._outputs(data, wanted))
        return xr.DataArray(found, {"trial": data.trial.values}, "trial", self.target)

    def score(self, data: Data, target: str | None = None) -> float:
        """R², or AUROC, which is below 0.5 if the probe points the wrong way on these data."""
        data = self._site(data)
        found = read_target(
            data, target or self.target, "classes" if self.classes else "continuous", complete_trials(data)
        )
        wanted = ~np.isnan(found.values)
        values = found.values[wanted]
        if self.classes and found.classes:
            if unknown := set(found.classes) - set(self.classes):
                raise StreambankError(
                    f"The probe knows the classes {listing(self.classes)}, not {listing(unknown)}. Relabel them."
                )
            values = np.array([self.classes.index(name) for name in found.classes])[values.astype(int)]
        return score(replace(found, classes=self.classes), values, self._outputs(data, wanted))

    @property
    def direction(self) -> xr.DataArray:
        """The weights in raw activation units, for `sb.Steer`: adding them raises the probe's output."""
        coords = {"layer": self.layer, "position": self.position, "built_from": np.array(self.built_from, object)}
        coords |= {"model_id": np.array(self.model_id, object)} if self.model_id else {}
        found = xr.DataArray(self.weights.T.astype(np.float32), coords, ("label", "hidden"), "direction")
        return found.isel(label=0) if len(found) == 1 else found.assign_coords(label=self.classes)

    def to_sklearn(self) -> Any:
        """A fitted `Ridge` or `LogisticRegression` that takes raw activations."""
        from sklearn.linear_model import LogisticRegression, Ridge

        if self.classes is None:
            estimator = Ridge(alpha=self.penalty)
            estimator.coef_, estimator.intercept_ = self.weights[:, 0], self.intercept[0]
        else:
            estimator = LogisticRegression(C=1 / (self.penalty or 1))
            estimator.coef_, estimator.intercept_ = self.weights.T, self.intercept
            try:
                estimator.classes_ = np.array(self.classes, float)
            except ValueError:
                estimator.classes_ = np.array(self.classes)
        estimator.n_features_in_ = len(self.weights)
        return estimator

    def save(self, path: Any) -> None:
        """Write one safetensors file."""
        from safetensors.numpy import save_file

        arrays = {name: np.ascontiguousarray(getattr(self, name), np.float64) for name in ("weights", "intercept")}
        save_file(
            arrays, path, {"streambank_probe": json.dumps({k: v for k, v in vars(self).items() if k not in arrays})}
        )

    @classmethod
    def load(cls, path: Any) -> "Probe":
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(path, "np") as file:
                arrays = {name: file.get_tensor(name) for name in ("weights", "intercept")}
                return cls(**json.loads(file.metadata()["streambank_probe"]), **arrays)
        except (SafetensorError, KeyError, TypeError, OSError) as error:
            raise StreambankError(
                f"{path} is not a saved probe ({error}). Give a file written by Probe.save."
            ) from None
