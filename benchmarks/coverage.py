"""How often each 95% interval holds the true value, in seeded simulations: `python -m benchmarks.coverage`.

Each draw of a sweep is one layer of a made-up result, so that a case goes through `sb.metrics` once.
"""

import logging
from functools import partial

import numpy as np
import xarray as xr
from scipy.special import ndtr

import streambank as sb

TARGET = 0.92
FRESH = 1000  # trials on which each probe's true score is taken
POPULATION = 200_000  # trials from which a true value is taken


def sweep_result(draw, trials, draws, donors=0, answers=1, shift=0.5, lost=2.0):
    """Two choices, a skewed measure and a corrupt pass. Effects are shared by a question's answers, and by a donor."""
    question = np.arange(trials) // answers
    coords = {"prompt_id": ("trial", np.arange(trials)), "group_id": ("trial", question), "value": ("choice", [0, 1.0])}
    effect = 0.8 * draw.normal(size=(trials, draws))[question] + 0.6 * draw.normal(size=(trials, draws))
    if donors:
        weights = np.arange(1, donors + 1) ** -0.7  # matching by length makes some donors far more used than others
        donor = draw.choice(donors, trials, p=weights / weights.sum())
        effect = 0.6 * effect + 0.8 * draw.normal(size=(donors, draws))[donor]
        coords["donor"] = "trial", donor
    clean = 3 + 0.5 * draw.normal(size=(trials, draws))
    corrupt = clean - lost - draw.normal(size=(trials, draws))[question]
    passes = {"": clean - shift + effect, "clean_": clean, "null_": clean, "corrupt_": corrupt}
    variables = {}
    for prefix, gap in passes.items():
        variables[f"{prefix}logits"] = ("trial", "layer", "choice"), np.stack([0 * gap, gap], -1)
        variables[f"{prefix}top_token"] = ("trial", "layer"), (gap > 0).astype(int)
        variables[f"{prefix}kl"] = ("trial", "layer"), (gap - clean) ** 2  # near no edit, KL is quadratic
    return xr.Dataset(variables, coords)


SWEEPS = {
    "20 independent trials": {"trials": 20},
    "200 independent trials": {"trials": 200},
    "30 questions with 3 answers": {"trials": 90, "answers": 3},
    "200 trials, 25 unequal donors": {"trials": 200, "donors": 25},
    "200 trials, 10 unequal donors": {"trials": 200, "donors": 10},
    "60 questions with 3 answers, 25 donors": {"trials": 180, "answers": 3, "donors": 25},
    "30 trials, weak corruption": {"trials": 30, "lost": 0.7},
}
SWEEP_METRICS = ("logit_diff_change", "expected_confidence_change", "change_rate", "mean_kl", "logit_diff_recovery")


def covered(result, name, truth):
    """The share of draws whose interval holds the truth, among those in which the metric is defined."""
    holds = (result[f"{name}_low"] <= truth) & (truth <= result[f"{name}_high"])
    return float(holds.sum() / result[name].notnull().sum())


def sweep_coverage(case, draws):
    draw = np.random.default_rng(0)
    # Sharing changes no trial's own distribution, so independent trials give the true values.
    alone = {name: value for name, value in case.items() if name not in ("trials", "donors", "answers")}
    truth = sb.metrics(sweep_result(draw, POPULATION, 1, **alone)).squeeze()
    found = sb.metrics(sweep_result(draw, draws=draws, **case))
    return {name: covered(found, name, float(truth[name])) for name in SWEEP_METRICS}


def probe_data(draw, trials, signal, answers=1, width=20):
    """A number and a class, each carried by the first feature. The covariate explains some of the same."""
    question = np.arange(trials) // answers
    x = (0.8 * draw.normal(size=(trials, width))[question] + 0.6 * draw.normal(size=(trials, width))).astype(np.float32)
    other, noise = draw.normal(size=trials), draw.normal(size=trials)[question]
    y = signal * x[:, 0] + 0.5 * other + noise
    columns = {"y": y, "label": y > np.median(y), "covariate": other + 0.5 * x[:, 0], "question": question}
    return xr.Dataset({"resid": (("trial", "hidden"), x)}, {name: ("trial", each) for name, each in columns.items()})


PROBES = {
    "10 trials, strong signal": {"trials": 10, "signal": 4, "width": 3},
    "40 trials, strong signal": {"trials": 40, "signal": 4},
    "100 trials, no signal": {"trials": 100, "signal": 0},
    "200 trials": {"trials": 200, "signal": 1},
    "200 trials, near the ceiling": {"trials": 200, "signal": 20},
    "60 questions with 3 answers": {"trials": 180, "signal": 1, "answers": 3},
}


def true_scores(draw, fit, case):
    """What probes that are trained on four fifths of the trials score on fresh ones: a second fold, which is large."""
    sizes = case["trials"] * 4 // 5, FRESH
    data = xr.concat([probe_data(draw, **case | {"trials": size}) for size in sizes], "trial")
    part = np.repeat([0, 1], sizes)
    data = data.assign_coords(part=("trial", part), question=data.question + FRESH * part)
    found = fit(data, folds="part").isel(fold=1)
    return xr.Dataset({"score": found.fold_score, "unique": found.fold_joint_score - found.fold_baseline_score})


def probe_coverage(case, draws):
    draw = np.random.default_rng(0)
    fit = partial(sb.probe, target=["y", "label"], covariates="covariate", groups="question")
    truth = xr.concat([true_scores(draw, fit, case) for _ in range(draws // 4)], "draw").mean("draw")
    names = [name + suffix for name in truth for suffix in ("", "_low", "_high")]
    found = xr.concat([fit(probe_data(draw, **case))[names] for _ in range(draws)], "draw")
    return {
        f"{name} ({unit})": covered(found.sel(target=target), name, float(truth[name].sel(target=target).squeeze()))
        for name in truth
        for target, unit in (("y", "R²"), ("label", "AUROC"))
    }


def false_positive_rate(draws, shuffles=19, trials=60, width=16):
    """How often a vector from random labels has p ≤ 0.05: against its controls, and by its own interval alone."""
    draw = np.random.default_rng(0)
    spread = np.arange(1, width + 1) ** -1.0  # a few directions hold most of the variance, as in real activations
    data = xr.DataArray(draw.normal(size=(trials, draws, width)) * spread, dims=("trial", "layer", "hidden"))
    vectors = sb.steering_vectors(data[: trials // 2], data[trials // 2 :], shuffles=shuffles)
    gradients = xr.DataArray(1 + 0.3 * draw.normal(size=(trials, width)), dims=("trial", "hidden"))
    effect = xr.dot(gradients, vectors, dim="hidden")
    none = xr.DataArray(np.zeros(trials), dims="trial")
    passes = {"": effect, "clean_": none, "null_": none}
    result = xr.Dataset(coords={"prompt_id": ("trial", np.arange(trials))})
    for prefix, values in passes.items():
        result = result.assign({f"{prefix}shift": values, f"{prefix}top_token": xr.zeros_like(values, int)})
    real = sb.metrics(result.drop_vars("n")).sel(vector="real")
    by_interval = ndtr(-abs(real.shift_change / real.shift_change_se)) <= 0.025
    return float((real.shift_change_p_value <= 0.05).mean()), float(by_interval.mean())


def main(sweep_draws=4000, probe_draws=300):
    logging.getLogger("streambank").setLevel(logging.ERROR)
    worst = 1.0
    for cases, measure, draws in ((SWEEPS, sweep_coverage, sweep_draws), (PROBES, probe_coverage, probe_draws)):
        for name, case in cases.items():
            shares = measure(case, draws)
            worst = min(worst, *shares.values())
            print(f"{name}: " + ", ".join(f"{metric} {share:.1%}" for metric, share in shares.items()), flush=True)
    against_controls, alone = false_positive_rate(sweep_draws // 2)
    print(f"Random labels are significant in {against_controls:.1%} against controls, and {alone:.1%} without.")
    return int(worst < TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
