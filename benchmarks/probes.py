"""A probe grid: per cell, one tuned ridge with its variance partition and one tuned logistic probe, on five folds."""

import numpy as np
import torch
import xarray as xr

import streambank as sb
from streambank.workers.executors.local_tasks import cores

from .common import Row, timed


def synthetic(trials, width, cells):
    """Features with a power-law spectrum and a few outlier dimensions, as real activations have."""
    random = np.random.default_rng(width)
    latent = random.standard_normal((trials, 1024), np.float32)
    mixing = (
        random.standard_normal((cells, 1024, width), np.float32) * np.arange(1, 1025, dtype=np.float32)[:, None] ** -0.5
    )
    resid = latent @ mixing + random.standard_normal((cells, trials, width), np.float32)
    resid[..., :4] = 50 * resid[..., :4] + 1000
    signal, covariate = latent[:, :200] @ random.standard_normal(200) / 14, random.standard_normal(trials)
    columns = {
        "confidence": signal + 0.3 * covariate + 0.7 * random.standard_normal(trials),
        "correct": signal + random.standard_normal(trials) > 0,
        "logprob": covariate,
        "fold": np.arange(trials) % 5,
        "prompt_id": np.arange(trials),
    }
    return xr.Dataset(
        {"resid": (("layer", "trial", "hidden"), resid)}, {name: ("trial", values) for name, values in columns.items()}
    )


def run(_, peers):
    for width, target in [(576, 3), (3584, 10), (5376, 5)]:
        data = synthetic(3000, width, 2 * cores())
        sb.probe(data.isel(trial=slice(100), hidden=slice(8)), "confidence")
        seconds, result = timed(
            lambda data=data: sb.probe(data, ["confidence", "correct"], covariates=["logprob"], folds="fold"), 2
        )
        seconds, first = seconds / data.sizes["layer"], result.isel(layer=0, position=0)
        ours = [float(first.score[0]), float(first.joint_score[0]), float(first.score[1])]
        names = {"y": "confidence", "label": "correct", "covariate": "logprob", "folds": "fold"}
        inputs = {key: torch.tensor(data[name].values) for key, name in names.items()} | {
            "x": torch.tensor(data.resid.values[0])
        }
        inputs["y"] = inputs["y"].float()
        parts, scores = peers("probe", peer="scikit-learn", threads=cores(), **inputs)
        if np.abs(np.subtract(ours, scores)).max() > 0.01:
            raise AssertionError(f"scores differ: {ours} and {scores}")
        case, note = (
            f"3,000 by {width:,}",
            f"its ridge {parts[0]:.3g} s; scores within {np.abs(np.subtract(ours, scores)).max():.0e}",
        )
        yield Row(
            "Probe grid, per cell",
            case,
            f"{seconds:.3g} s",
            f"scikit-learn {sum(parts):.3g} s",
            sum(parts) / seconds,
            at_least=target,
            note=note,
        )
        if peers.python:
            seconds = (
                timed(lambda data=data: sb.probe(data, "confidence", covariates=["logprob"], folds="fold"))[0]
                / data.sizes["layer"]
            )
            (theirs,), scores = peers("probe", peer="himalaya", threads=cores(), **inputs)
            note = f"R² {ours[0]:.3f}, against its {scores[0]:.3f}"
            yield Row(
                "Probe grid, per cell",
                f"{case}, ridge alone",
                f"{seconds:.3g} s",
                f"himalaya {theirs:.3g} s",
                theirs / seconds,
                note=note,
            )
