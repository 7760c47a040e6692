"""A probe grid: per cell, one tuned ridge with its variance partition and one tuned logistic probe, on five folds."""

import tempfile

import numpy as np
import torch
import xarray as xr

import streambank as sb
from streambank.workers.executors.local_tasks import cores

from .common import MODELS, Row, questions, timed
from .extraction import TEMPLATE

JOB = "Probe grid, per cell"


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
    confidence = signal + 0.3 * covariate + 0.7 * random.standard_normal(trials)
    return dataset(resid, confidence, signal + random.standard_normal(trials) > 0, covariate)


def dataset(resid, confidence, correct, logprob):
    trials = np.arange(resid.shape[1])
    columns = {
        "confidence": confidence,
        "correct": correct,
        "logprob": logprob,
        "fold": trials % 5,
        "prompt_id": trials,
    }
    return xr.Dataset(
        {"resid": (("layer", "trial", "hidden"), resid)}, {name: ("trial", values) for name, values in columns.items()}
    )


def real(path, trials, width, cells):
    """SmolLM2's stream after right and swapped answers, with neighbouring layers side by side to make up the width."""
    rows = questions(path, trials)
    answers = [rows[i - 7 * (i % 2)]["answer"] for i in range(trials)]
    rows = [row | {"answer": answer} for row, answer in zip(rows, answers)]
    with tempfile.TemporaryDirectory() as out:
        keep = {"template": TEMPLATE, "positions": ["answer[-1]", "PANL"], "all_tokens": False}
        store = sb.extract(MODELS["SmolLM2"], rows, out=out, **keep).load()
    values = store.resid.transpose("position", "trial", "layer", "hidden").values.reshape(2, trials, -1)
    starts = np.linspace(8 * store.sizes["hidden"], values.shape[2] - width, cells).astype(int)
    resid = np.stack([values[i % 2, :, start : start + width] for i, start in enumerate(starts)])
    sizes = [[len(row[name]) for row in rows] for name in ("question", "answer")]
    return dataset(resid, np.log(sizes[0]), np.arange(trials) % 2 == 0, np.log(sizes[1]))


def against_peers(case, data, peers, target):
    def ours(targets, repeats):
        seconds, result = timed(lambda: sb.probe(data, targets, covariates=["logprob"], folds="fold"), repeats)
        return seconds / data.sizes["layer"], result.isel(layer=0, position=0)

    sb.probe(data.isel(trial=slice(100), hidden=slice(8)), "confidence")
    seconds, first = ours(["confidence", "correct"], 2)
    scores = [float(first.score[0]), float(first.joint_score[0]), float(first.score[1])]
    names = {"y": "confidence", "label": "correct", "covariate": "logprob", "folds": "fold"}
    inputs = {key: torch.tensor(data[name].values) for key, name in names.items()}
    inputs |= {"x": torch.tensor(data.resid.values[0]), "y": inputs["y"].float()}
    parts, theirs = peers("probe", peer="scikit-learn", threads=cores(), **inputs)
    if (gap := np.abs(np.subtract(scores, theirs)).max()) > 0.01:
        raise AssertionError(f"scores differ: {scores} and {theirs}")
    against, note = f"scikit-learn {sum(parts):.3g} s", f"its ridge {parts[0]:.3g} s; scores within {gap:.0e}"
    yield Row(JOB, case, f"{seconds:.3g} s", against, sum(parts) / seconds, at_least=target, note=note)
    if peers.python and target == 10:
        seconds, _ = ours("confidence", 1)
        (slow,), theirs = peers("probe", peer="himalaya", threads=cores(), **inputs)
        note = f"R² {scores[0]:.3f}, against its {theirs[0]:.3f}"
        yield Row(JOB, f"{case}, ridge alone", f"{seconds:.3g} s", f"himalaya {slow:.3g} s", slow / seconds, note=note)


def run(data, peers):
    for width, target in [(576, 3), (3584, 10), (5376, 5)]:
        yield from against_peers(f"3,000 by {width:,}", synthetic(3000, width, 2 * cores()), peers, target)
    yield from against_peers("3,000 by 3,584, real", real(data, 3000, 3584, 2 * cores()), peers, 10)
