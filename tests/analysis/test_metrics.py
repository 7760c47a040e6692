"""A sweep's metrics, errors, controls and plots, on made-up results."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import streambank as sb
from benchmarks import coverage
from streambank.analysis import metrics
from streambank.analysis.metrics import is_result_name

CELLS = {"layer": [0, 1], "position": ["a", "b"], "knob": ["x", "y", "z"]}


def made_up(trials=30, choices=3, cells=CELLS, seed=0, **columns):
    """A result with a dimension and a measure that the metrics know nothing of."""
    draw, result = np.random.default_rng(seed), xr.Dataset(coords={**cells, "trial": np.arange(trials) // 2})
    result = result.assign_coords({k: ("trial", v) for k, v in {"prompt_id": np.arange(trials), **columns}.items()})
    for prefix, dims in {"": ("trial", *cells), "clean_": ("trial",), "corrupt_": ("trial",)}.items():
        shape = [result.sizes[dim] for dim in dims]
        result[f"{prefix}top_token"] = dims, draw.integers(3, size=shape)
        result[f"{prefix}cost"] = dims, draw.exponential(size=shape) * (prefix != "clean_")
        if choices:
            result[f"{prefix}logits"] = (*dims, "choice"), draw.normal(size=[*shape, choices])
            result[f"{prefix}choice_prob"] = dims, draw.uniform(0.001, 0.003, shape)
    return result.assign({f"null_{name[6:]}": result[name] for name in result if name.startswith("clean_")})


def jackknife(values, groups):
    left_out = np.array([values[groups != each].mean() for each in set(groups)])
    return ((left_out - values.mean()) ** 2).sum() * (len(left_out) - 1) / len(left_out)


def test_any_measure_and_dimension_is_summarised(tmp_path):
    result = made_up(choices=0)
    found = sb.metrics(result)
    np.testing.assert_allclose(found.cost_change, result.cost.mean("trial"))
    np.testing.assert_allclose(found.mean_cost_se, stats.sem(result.cost.values))
    np.testing.assert_allclose(found.cost_recovery, 100 * (1 - result.cost.mean("trial") / result.corrupt_cost.mean()))
    np.testing.assert_allclose(sb.trial_metrics(result).cost_change, result.cost)
    assert sb.plot(found).axes[0].get_ylabel() == "cost change"
    sb.to_csv(result.assign(found), tmp_path / "cells.csv")
    assert len(pd.read_csv(tmp_path / "cells.csv")[["knob", "mean_cost", "cost_change_low"]]) == 12


def test_every_name_of_a_result_is_known():
    result = made_up(correct_choice=np.zeros(30, int)).assign_coords(value=("choice", [0, 0.5, 1]))
    result = result.assign_coords(control=("knob", [False, True, True]))
    assert all(is_result_name(name, ["cost"]) for name in [*result, *sb.metrics(result), *sb.trial_metrics(result)])
    assert not any(map(is_result_name, ["cost", "mean_cost", "correct", "question", "numbers"]))


def test_the_correct_choice_anchors_the_difference_and_plots_tell_the_choices_share():
    correct = np.arange(30) % 2
    result = made_up(choices=2, correct_choice=correct)
    found, logits = sb.metrics(result), result.logits.values[:, 1, 0, 2]
    gaps = logits[np.arange(30), correct] - logits[np.arange(30), 1 - correct]
    assert float(found.logit_diff[1, 0, 2]) == pytest.approx(gaps.mean())
    exact = stats.binomtest(int((gaps > 0).sum()), 30).proportion_ci()
    assert [float(found[f"accuracy_{end}"][1, 0, 2]) for end in ("low", "high")] == pytest.approx(exact, abs=0.01)
    for kind in ("lines", "heatmap"):
        assert "The choices hold 0.2" in sb.plot(found, kind=kind).get_supxlabel().replace("0.19", "0.2")


@pytest.mark.parametrize("seed", range(3))
def test_errors_equal_a_jackknife_by_hand(seed):
    group, donor = np.random.default_rng(seed).integers(20, size=(2, 60))
    values = made_up(60, seed=seed).cost.values[:, 0, 0, 0]
    grouped, crossed = (
        float(sb.metrics(made_up(60, seed=seed, group_id=group, **more)).mean_cost_se[0, 0, 0])
        for more in ({}, {"donor": donor})
    )
    ways = [jackknife(values, each) for each in (group, donor, 20 * group + donor)]
    assert grouped == pytest.approx(ways[0] ** 0.5)
    assert crossed == pytest.approx(max(ways[0] + ways[1] - ways[2], *ways[:2]) ** 0.5, rel=0.05)


def test_own_donors_change_nothing_and_a_pair_patched_both_ways_counts_once():
    def error(**columns):
        return sb.metrics(made_up(**columns)).mean_cost_se

    np.testing.assert_allclose(error(donor_prompt_id=100 + np.arange(30)), error())
    np.testing.assert_allclose(error(donor_prompt_id=np.full(30, 100)), error())
    assert (error(donor_prompt_id=np.arange(30) ^ 1) >= error(group_id=np.arange(30) // 2) - 1e-12).all()


@pytest.mark.parametrize("trials", [2, 5, 40])
def test_intervals_stay_in_range_and_have_width(trials):
    result = made_up(trials, seed=trials).assign_coords(value=("choice", [0, 0.5, 1]))
    unchanged = result.assign(logits=result.clean_logits.broadcast_like(result.logits))
    for found in map(sb.metrics, (result, unchanged)):
        for name in ("change_rate", "top_confidence", "expected_confidence", "mean_choice_prob", "cost_change"):
            low, high = found[f"{name}_low"], found[f"{name}_high"]
            assert ((low >= 0) & (low <= found[name]) & (found[name] <= high)).all(), name
            assert (high <= 1).all() or name == "cost_change"
        assert (found.change_rate_high > found.change_rate_low).all()
        assert (found.top_confidence_change_high > found.top_confidence_change_low).all()


def test_p_values_rank_the_real_vector_among_its_controls():
    result = made_up(cells={"layer": [0, 1], "position": ["a"], "vector": np.arange(20)})
    result = result.assign_coords(control=("vector", np.arange(20) > 0))
    result.cost[:, 0, 0, 0] += 5
    found = sb.metrics(result).isel(position=0)
    sizes = abs(found.cost_change.values)
    np.testing.assert_allclose(found.cost_change_p_value[:, 0], (sizes >= sizes[:, :1]).mean(1))
    assert found.cost_change_p_corrected[0, 0] == 0.05 and found.cost_change_p_value[:, 1:].isnull().all()
    np.testing.assert_allclose(found.mean_cost_control_max, found.mean_cost[:, 1:].max("vector"))
    figure = sb.plot(found, "cost_change")
    assert len(figure.axes) == 1 and "19 label-shuffled controls" in figure.get_supxlabel()
    np.testing.assert_allclose(figure.axes[0].lines[0].get_ydata(), found.cost_change[:, 0])
    dots = sb.plot(found, "cost_change", kind="heatmap").axes[0].collections[0].get_offsets()
    assert dots[:, 1].tolist() == np.flatnonzero(found.cost_change_p_value[:, 0] <= 0.05).tolist() != []


def test_random_labels_are_significant_one_time_in_twenty():
    against_controls, alone = coverage.false_positive_rate(400)
    assert 0.02 < against_controls < 0.08 and alone > 0.5


@pytest.mark.parametrize("case", ["20 independent trials", "60 questions with 3 answers, 25 donors"])
def test_sweep_intervals_cover(case):
    assert min(coverage.sweep_coverage(coverage.SWEEPS[case], 1000).values()) >= coverage.TARGET


def test_a_summary_is_the_same_in_blocks_of_any_size(monkeypatch):
    result = made_up(correct_choice=np.arange(30) % 3).assign_coords(control=("knob", [False, True, True]))
    whole = sb.metrics(result)
    for most in (1, 400, 600):  # one cell at a time; some knobs; one layer
        monkeypatch.setattr(metrics, "BLOCK_VALUES", (most, most))
        xr.testing.assert_allclose(sb.metrics(result), whole, rtol=1e-12)


def test_results_that_are_stacked_keep_their_own_summaries():
    parts = [made_up(seed=seed).assign_coords(value=("choice", [0, 0.5, 1])) for seed in (0, 1)]
    stacked = sb.metrics(xr.concat(parts, "model"))
    for name in ("logit_diff_change", "change_rate", "top_confidence_se", "logit_diff_recovery"):
        np.testing.assert_allclose(stacked[name], [sb.metrics(part)[name] for part in parts])
