"""A probe fitted on all trials of one site."""

import json
import logging
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import xarray as xr

from streambank.analysis.massive import massive_trials, report_massive
from streambank.analysis.probing.cells import CellJob, Problem, read_sites, readable, score
from streambank.analysis.probing.matrices import Device, Matrix, row_blocks
from streambank.analysis.probing.relatives import site_keys
from streambank.analysis.probing.targets import Target, read_target
from streambank.analysis.sites import (
    Data,
    Features,
    as_dataset,
    complete_trials,
    load,
    model_id,
    require_finite,
    stored_sites,
)
from streambank.analysis.vectors import with_source
from streambank.errors import StreambankError, listing

log = logging.getLogger("streambank")
_OF_OTHER_SITES = ("features", "among_heads")  # a probe of `resid` is saved without them, so older versions load it


@dataclass(frozen=True)
class FitJob:
    """Gives weights (hidden, output) in raw activation units, the intercept, the penalty and convergence."""

    cell: CellJob
    method: str

    def __call__(self) -> dict[str, Any]:
        with closing(read_sites([self.cell.site], self.cell.wanted)) as raw:
            (problem,) = self.cell.without_massive(raw)
            if len(np.unique(problem.targets[0].values)) < max(2, problem.targets[0].outputs):
                raise StreambankError(
                    "A value of the target has only trials of massive norm. Pass keep_massive=True if that is meant."
                )
            found = _mean_difference(raw, problem) if self.method == "mean_difference" else self._linear(raw, problem)
        return found | {"massive": np.delete(np.flatnonzero(self.cell.wanted), problem.rows)}

    def _linear(self, raw: Matrix, problem: Problem) -> dict[str, Any]:
        fitted = problem.fit(raw, -1, [False], Device(self.cell.device), shuffled=False)
        design, fit = fitted.design, fitted.fits[0]
        weights = design.weights(fit.theta[:, 0]) * design.scale[:, None]
        design.z.close()
        if not fit.converged.all():
            raise StreambankError("The probe did not converge. Use a larger penalty.")
        intercept = fit.beta[0, 0] * fitted.fixed[0, 0] - design.mean @ weights
        return {"weights": weights, "intercept": intercept, "penalty": float(fit.penalty[0])}


def _mean_difference(raw: Matrix, problem: Problem) -> dict[str, Any]:
    rows = [problem.rows[problem.targets[0].values[:, 0] == label] for label in (0, 1)]
    low, high = (np.sum([block.sum(0, dtype=np.float64) for block in raw.take(each)], 0) / len(each) for each in rows)
    return {"weights": (high - low)[:, None], "intercept": np.atleast_1d((low - high) @ (low + high) / 2)}


def key_texts(keys: np.ndarray) -> list[str]:
    return [f"{key:x}" for key in keys.tolist()]


class Score(float):
    """A number, with `attrs` that say how many trials it is of, which were left out, and whose model it was."""

    attrs: dict[str, Any]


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
    prefixes: str = ""  # the keys of the training trials' tokens up to the position
    massive_trials: list[Any] = field(default_factory=list)
    features: Features | None = None  # None is the residual stream
    among_heads: list[int] = field(default_factory=list)  # those from which the probe's one head was chosen

    def __repr__(self) -> str:
        classes = f", classes=[{listing(self.classes, 5)}]" if self.classes else ""
        where = f"site={self.site!r}, layer={self.layer!r}, position={self.position!r}"
        return f"Probe({self.target!r}{classes}, {where}, method={self.method!r})"

    @property
    def site(self) -> str:
        return self.features.site if self.features else "resid"

    def _own_features(self, data: Data) -> xr.Dataset:
        """The probe's site, and its heads or neurons, of these data."""
        labels = self.features.labels if self.features else {}
        for dim, own in labels.items():
            if dim in data.dims and dim in data.coords and np.isin(own, data[dim]).all():
                data = data.sel({dim: own})
        is_named = isinstance(data, xr.Dataset) and len(stored_sites(data)) > 1
        data = as_dataset(data, self.site if is_named else None)
        given = Features.of(data)
        if given.site != self.site or (labels and given.labels and given.labels != labels):
            raise StreambankError(
                f"This probe reads {self.site!r} {labels or ''!s:.100}, and these data hold {given.site!r} "
                f"{given.labels or ''!s:.100}. Give it the site that it was fitted on."
            )
        return data

    def _site(self, data: Data, allow_other_model: bool) -> tuple[xr.Dataset, dict[str, Any]]:
        """The probe's own site or, in data with one layer or one position, that one; and a record of the models."""
        data = self._own_features(data)
        for dim, label in (("layer", self.layer), ("position", self.position)):
            if label in data[dim].values.tolist():
                data = data.sel({dim: [label]})
            elif data.sizes[dim] > 1:
                raise StreambankError(
                    f"These data lack the probe's {dim} {label!r}. Select one of: {listing(data[dim].values)}."
                )
        if data.sizes["hidden"] != len(self.weights):
            raise StreambankError(
                f"This probe has width {len(self.weights)}, and these data are from another model, of width "
                f"{data.sizes['hidden']}. Fit one on this model's activations."
            )
        own = model_id(data)
        is_other = bool(self.model_id and own and own != self.model_id)
        if is_other and not allow_other_model:
            raise StreambankError(
                "This probe was fitted on another model. Fit one on this model's activations or, to compare "
                "checkpoints, pass allow_other_model=True."
            )
        return data, {"other_model": is_other} | ({"probe_model_id": self.model_id} if is_other else {})

    def _outputs(self, data: xr.Dataset, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the wanted trials, the probe's outputs and the activations' norms."""
        values = data.resid.data[:, 0, 0]
        blocks = (load(values[rows])[wanted[rows]] for rows in row_blocks(*values.shape))
        read = [(block @ self.weights, np.linalg.norm(block, axis=1)) for block in blocks]
        outputs, norms = map(np.concatenate, zip(*read))
        require_finite(outputs, f"layer {self.layer}, position {self.position}")
        return outputs + self.intercept, norms

    def _trained_on(self, data: xr.Dataset) -> np.ndarray:
        """Whether each trial is a training prompt, or has the same tokens as one up to the position."""
        prefixes, prompts = set(self.prefixes.split()), set(self.built_from.split())
        seen = np.array([key in prefixes for key in key_texts(site_keys(data)[:, 0])])
        return seen | [str(each) in prompts for each in data.prompt_id.values] if "prompt_id" in data else seen

    def predict(self, data: Data, *, allow_other_model: bool = False) -> xr.DataArray:
        """Per trial: the value, the second class's probability, or the likeliest class's number.

        A difference of means has no probabilities, and gives the projection, which is 0 midway between the classes.
        """
        data, attrs = self._site(data, allow_other_model)
        found, wanted = np.full(data.sizes["trial"], np.nan), complete_trials(data)
        found[wanted] = readable(self.classes if self.method == "linear" else None, self._outputs(data, wanted)[0])
        return xr.DataArray(found, {"trial": data.trial.values}, "trial", self.target, attrs)

    def score(
        self,
        data: Data,
        target: str | None = None,
        *,
        keep_training: bool = False,
        keep_massive: bool = False,
        allow_other_model: bool = False,
    ) -> Score:
        """R², or AUROC, which is below 0.5 if the probe points the wrong way on these data.

        Trials that the probe was trained on do not count, nor do rare ones of massive norm. The score's `attrs` tell.
        """
        data, attrs = self._site(data, allow_other_model)
        usable = complete_trials(data)
        trained = np.zeros_like(usable) if keep_training else usable & self._trained_on(data)
        if trained.sum() == usable.sum():
            raise StreambankError(
                "The probe was trained on all of these trials, or on their tokens up to its position. Score it on "
                "others, or pass keep_training=True for the training score."
            )
        if trained.any():
            log.info("Leaving out the %d of %d trials that the probe was trained on.", trained.sum(), usable.sum())
        found = read_target(data, target or self.target, "classes" if self.classes else "continuous", usable & ~trained)
        wanted = ~np.isnan(found.values)
        values = self._in_own_classes(found)[wanted]
        outputs, norms = self._outputs(data, wanted)
        massive = (
            np.zeros(len(norms), bool)
            if keep_massive or not Features.of(data).can_be_massive
            else massive_trials(norms)
        )
        number = Score(score(replace(found, classes=self.classes), values[~massive], outputs[~massive]))
        number.attrs = attrs | {
            "n": int((~massive).sum()),
            "n_training": int(trained.sum()),
            "massive_trials": report_massive(data.trial.values[wanted][massive]),
        }
        return number

    def _in_own_classes(self, target: Target) -> np.ndarray:
        if not self.classes or not target.classes:
            return target.values
        if unknown := set(target.classes) - set(self.classes):
            raise StreambankError(
                f"The probe knows the classes {listing(self.classes)}, not {listing(unknown)}. Relabel them."
            )
        return np.array([self.classes.index(name) for name in target.classes])[np.nan_to_num(target.values).astype(int)]

    @property
    def direction(self) -> xr.DataArray:
        """The weights in raw activation units, for `sb.Steer`: adding them raises the probe's output."""
        coords = {"layer": self.layer, "position": self.position}
        found = xr.DataArray(self.weights.T.astype(np.float32), coords, ("label", "hidden"), "direction")
        found = self.features.restored(found) if self.features else found
        if self.among_heads:  # an edit takes a vector for every head
            found = found.expand_dims("head", 1).reindex(head=self.among_heads, fill_value=0)
        found = with_source(found, self.model_id, self.built_from)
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
        about = {name: value for name, value in vars(self).items() if name not in (*arrays, *_OF_OTHER_SITES)}
        about |= (
            {"features": asdict(self.features), "among_heads": self.among_heads}
            if self.features and self.site != "resid"
            else {}
        )
        save_file(arrays, path, {"streambank_probe": json.dumps(about)})

    @classmethod
    def load(cls, path: Any) -> "Probe":
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(path, "np") as file:
                arrays = {name: file.get_tensor(name) for name in ("weights", "intercept")}
                about = json.loads(file.metadata()["streambank_probe"])
                features = Features(**about.pop("features")) if "features" in about else None
                return cls(**about, **arrays, features=features)
        except (SafetensorError, KeyError, TypeError, OSError) as error:
            raise StreambankError(
                f"{path} is not a saved probe ({error}). Give a file written by Probe.save."
            ) from None
