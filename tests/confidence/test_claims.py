"""Each claim's test, just on either side of its threshold."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

from streambank.confidence import claims, routes
from streambank.confidence.behaviour import Behaviour
from streambank.confidence.claims import REFUTED, SUPPORTED, UNCLEAR
from streambank.confidence.effects import CONFIDENCE, Effect, by_donor, patching_fault, pooled
from streambank.confidence.flow import SITES, flow_figure
from streambank.confidence.formats import SHIPPED

EARLY, LATE, FLAT = np.array([0, 1, 0, 0.0]), np.array([0, 0, 1, 1.0]), np.zeros(4)


def effect(curves, margin=0.004, trials=20, floor=0.0):
    """Trials whose means are these curves, and whose corrected 95% intervals reach `margin` to each side."""
    means = np.stack([np.atleast_1d(curve) for curve in curves.values()], 1)
    quantile = stats.t.ppf(1 - 0.025 / len(means), trials - 1)
    noise = stats.zscore(np.random.default_rng(0).normal(size=(trials, *means.shape)), ddof=1)
    values = means + noise * margin / quantile * trials**0.5
    coords = {"trial": range(trials), "layer": range(len(means)), "position": list(curves)}
    return Effect(xr.DataArray(values, coords), floor, trials, (trials,))


@pytest.mark.parametrize(
    ("panl", "options", "verdict"),
    [
        (0.055 * EARLY, {}, SUPPORTED),
        (0.053 * EARLY, {}, UNCLEAR),
        (0.047 * EARLY, {}, UNCLEAR),
        (0.045 * EARLY, {}, REFUTED),
        (0.055 * EARLY, {"floor": 0.053}, UNCLEAR),
        (EARLY, {"trials": 10}, SUPPORTED),
        (EARLY, {"trials": 9}, UNCLEAR),
        (0.51 * EARLY + LATE, {}, SUPPORTED),
        (0.5 * EARLY + LATE, {}, UNCLEAR),
        (0.49 * EARLY + LATE, {}, REFUTED),
    ],
)
def test_order(panl, options, verdict):
    assert claims.order(effect({"PANL": panl, "CC": LATE}, **options)) == verdict


@pytest.mark.parametrize("site", claims.CONTROL_SITES)
@pytest.mark.parametrize(
    ("size", "verdict"), [(0.095, SUPPORTED), (0.097, UNCLEAR), (0.105, REFUTED), (-0.105, REFUTED)]
)
def test_controls(site, size, verdict):
    assert claims.controls(effect({"PANL": 0.4 * EARLY, "CC": LATE, "PANL+1": FLAT, site: size * EARLY})) == verdict


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({routes.CACHE: 0.108}, SUPPORTED),
        ({routes.CACHE: 0.102}, UNCLEAR),
        ({routes.CACHE: 0.092}, REFUTED),
        ({routes.CACHE: 0.5, routes.CACHE_CONTROL: 0.408}, REFUTED),
        *(
            ({route: size}, verdict)
            for route in (routes.AT_CC, routes.AFTER_PANL)
            for size, verdict in [(0.095, SUPPORTED), (0.097, UNCLEAR), (0.105, REFUTED)]
        ),
    ],
)
def test_retrieval(changes, verdict):
    lost = effect({**dict.fromkeys(routes.JUDGED, 0.0), routes.CACHE: 1.0, **changes})
    assert claims.all_of(claims.retrieval(lost).values()) == verdict


@pytest.mark.parametrize(
    ("unique", "score", "verdict"),
    [(0.0165, 0.5, SUPPORTED), (0.0155, 0.5, UNCLEAR), (0.0035, 0.5, REFUTED), (4.0, 0.0, REFUTED)],
)
def test_variance(unique, score, verdict):
    """Over two layers, a margin of 0.005 widens to 0.0063: t(4) is 3.50 at 98.75%, and 2.78 at 97.5%."""
    probes = xr.Dataset(coords={"layer": [0, 1], "position": ["PANL"], "fold": range(5)})
    for name, value in {"unique": unique, "score": score}.items():
        for end, margin in {"": 0, "_low": -0.005, "_high": 0.005}.items():
            probes[name + end] = ("layer", "position"), np.array([[0], [value]]) + margin
    assert claims.adds_variance(probes) == verdict


def judge(rivals=0, unannounced=True, swap=EARLY):
    changes = [1.0, *[1.1] * rivals, *[0.9] * (19 - rivals)]
    shuffles = xr.Dataset({CONFIDENCE: ("vector", changes)}, {"vector": ["real", *map(str, range(19))]})
    form = SimpleNamespace(is_unannounced=unannounced)
    found = SimpleNamespace(sweeps={"shuffles": shuffles}, probes={}, behaviour=SimpleNamespace(form=form))
    curves = {"steering": EARLY, "swap": swap}
    return claims.judge(
        found, {name: effect({"PANL": c, "PANL+1": FLAT, "CC": LATE}) for name, c in curves.items()}, None
    )


def test_steering_must_beat_every_shuffled_vector():
    assert [judge(rivals)[claims.ORDER]["steering"] for rivals in (0, 1)] == [SUPPORTED, UNCLEAR]


@pytest.mark.parametrize(("share", "corrupt", "is_void"), [(0.06, 0.8, False), (0.04, 0.8, True), (0.9, 0.95, True)])
def test_patching_needs_a_rating_that_was_lowered(share, corrupt, is_void):
    levels = {"clean_logit_diff": 1.0, "corrupt_logit_diff": corrupt, "logit_diff_floor": 0.1}
    assert bool(patching_fault(xr.Dataset({"corrupt_choice_prob": share, **levels}))) == is_void


def test_automatic():
    found = [judge(swap=size * EARLY)[claims.AUTOMATIC]["overall"] for size in (0.055, 0.05, 0.045)]
    assert found == [SUPPORTED, UNCLEAR, REFUTED] and claims.AUTOMATIC not in judge(unannounced=False)


def test_overall_verdicts():
    assert claims.most_of([SUPPORTED, SUPPORTED, UNCLEAR, UNCLEAR]) == SUPPORTED
    assert claims.most_of([SUPPORTED, UNCLEAR, UNCLEAR]) == claims.most_of([SUPPORTED] * 3 + [REFUTED]) == UNCLEAR


def test_the_error_of_two_groups_is_that_of_a_t_test():
    high, low = (effect({"PANL": size}, margin=0.3, trials=12).values for size in (0.9, -0.5))
    reference = stats.ttest_ind(high.values.ravel(), -low.values.ravel()).confidence_interval()
    np.testing.assert_allclose(np.ravel(pooled([high, low], 0).bounds("PANL")), np.array(reference) / 2)


def test_a_small_group_widens_the_error():
    many, few = (effect({"PANL": 0.5}, margin=0.3, trials=trials).values for trials in (400, 30))
    welch = np.hypot(stats.sem(many.values.ravel()), stats.sem(few.values.ravel())) / 2
    assert pooled([many, few], 0).error("PANL") == pytest.approx([welch], rel=0.02)


def test_intervals_cover_when_both_kinds_of_donor_are_used_over_and_over():
    """Each layer is one simulated study, in which the donors alone decide the shift, and its true mean is 0."""
    random = np.random.default_rng(0)
    across, within = random.integers(40, size=(2, 400))
    values = random.normal(size=(40, 2000, 1))[across] - random.normal(size=(40, 2000, 1))[within]
    shift = xr.DataArray(values, {"trial": range(400), "layer": range(2000), "position": ["PANL"]})
    found = pooled([by_donor(shift.assign_coords(donor=("trial", across)), within)], 0)
    assert 0.93 < np.mean(abs(found.at("PANL").mean(0)) < stats.t.ppf(0.975, 39) * found.error("PANL")) < 0.98


def test_a_figures_band_is_each_layers_own_t_interval():
    swap = effect(dict.fromkeys(SITES, EARLY), margin=0.3)
    low, high = stats.ttest_1samp(swap.at("PANL"), 0).confidence_interval()
    curves = swap.curves("shift").sel(position="PANL")
    np.testing.assert_allclose([curves.shift_low, curves.shift_high], [low, high])
    band = flow_figure(swap, "model", 4).axes[0].collections[1].get_paths()[0].vertices[:, 1]
    assert [band.min(), band.max()] == pytest.approx([low.min(), high.max()])


def test_one_wrong_answer_that_happens_to_be_rated_lowest_does_not_make_confidence_usable():
    """That happens by chance one time in eight."""
    table = pd.DataFrame({"stated": np.linspace(0.1, 0.8, 8), "correct": np.arange(8) > 0})
    behaviour = Behaviour(SHIPPED["class"], None, table, None)
    assert behaviour.calibration.auroc == 1 and "not shown" in behaviour.fault
