"""Plots and tables of results by head or neuron, and of estimates."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import streambank as sb


def screened(**sizes):
    """The cells count up from 0, and the last two are exact."""
    values = np.arange(np.prod(list(sizes.values()), dtype=float)).reshape(list(sizes.values()))
    variables = {"logit_diff_change": (list(sizes), values), "exact": (list(sizes), values >= values.size - 2)}
    return xr.Dataset(variables, {dim: np.arange(size) for dim, size in sizes.items()}, {"method": "screen"})


def test_a_head_map_outlines_the_exact_cells_on_the_callers_axes():
    ax = Figure().subplots()
    assert sb.plot(screened(layer=3, head=4), ax=ax) is ax.figure
    np.testing.assert_array_equal(ax.images[0].get_array(), np.arange(12).reshape(3, 4))
    assert [path.vertices[0].tolist() for path in ax.collections[0].get_paths()] == [[1.5, 1.5], [2.5, 1.5]]
    assert "the rest are estimates" in ax.texts[0].get_text()
    with pytest.raises(sb.StreambankError, match="2 panels"):
        sb.plot(screened(layer=3, position=2, head=4), ax=ax)


def test_the_largest_neurons_are_named_and_estimates_are_hollow():
    ax = sb.plot(screened(layer=2, neuron=500)).axes[0]
    assert [label.get_text() for label in ax.get_yticklabels()][:2] == ["1.499", "1.498"]
    assert [(bar.get_width(), bar.get_facecolor()[3]) for bar in ax.patches[:3]] == [(999, 1), (998, 1), (997, 0)]


def test_a_result_that_has_lost_its_marks_is_all_estimates(tmp_path):
    result = screened(layer=3)
    assert sb.plot(result.drop_vars("exact")).axes[0].get_ylabel().endswith("(estimated)")
    for table, exact in [
        (result, [False, True, True]),
        (result.set_coords("exact").logit_diff_change, [False, True, True]),
        (result.drop_vars("exact"), [False] * 3),
    ]:
        sb.to_csv(table, tmp_path / "table.csv")
        assert pd.read_csv(tmp_path / "table.csv").iloc[:, 1].tolist() == exact


def test_a_result_without_cells_is_one_bar():
    assert sb.plot(xr.Dataset({"logit_diff_recovery": 87.0})).axes[0].patches[0].get_width() == 87
