"""The PCA of a site, shaded tokens, and a probe's repr."""

from html.parser import HTMLParser

import numpy as np
import pytest
import tiny
import xarray as xr
from matplotlib.figure import Figure

import streambank as sb


class Page(HTMLParser):
    """The tags of some HTML, and the text, hint and style of each token."""

    def __init__(self, shaded):
        super().__init__()
        self.tags, self.tokens, self.own = set(), [], {}
        self.feed(shaded._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.own = dict(attrs)

    def handle_data(self, text):
        if self.own.get("title"):
            self.tokens.append((text, self.own["title"], self.own["style"]))

    @property
    def values(self):
        return [float(part.split(": ")[1]) for _, hint, _ in self.tokens for part in hint.split(", ")]


def test_a_pca_has_the_svds_coordinates_without_a_massive_trial(ds):
    site = ds.sel(layer=2, position="CC").compute()
    site.resid[0] *= 1000
    ax = Figure().subplots()
    assert sb.plot_pca(site, "label", ax=ax) is ax.figure
    values = site.resid.values[1:]
    left, sizes, _ = np.linalg.svd(values - values.mean(0), full_matrices=False)
    for label, drawn in enumerate(ax.collections):
        expected = (left * sizes)[site.label.values[1:] == label, :2]
        np.testing.assert_allclose(abs(drawn.get_offsets()), abs(expected), atol=1e-3)
    assert len(ax.collections) == 2 and f"{sizes[0] ** 2 / (sizes**2).sum():.1%}" in ax.get_xlabel()
    assert "1 of massive norm" in ax.get_title()


def test_a_pca_is_of_the_site_that_is_named(extract, tmp_path):
    ds = extract(tmp_path, tiny.make_rows(20), sites=["resid", "heads"]).sel(layer=1, position="CC", head=2)
    (ax,) = sb.plot_pca(ds, site="heads").axes
    left, sizes, _ = np.linalg.svd(ds.heads.values - ds.heads.values.mean(0), full_matrices=False)
    np.testing.assert_allclose(abs(ax.collections[0].get_offsets()), abs(left * sizes)[:, :2], atol=1e-4)
    assert ax.get_title() == "heads, head 2, layer 1, CC: 20 trials"


def test_a_pca_needs_one_site_at_which_trials_differ(ds):
    for data, message in ((ds, "one site"), (ds.sel(layer=1, position="tokens[0]"), "that differ")):
        with pytest.raises(sb.StreambankError, match=message):
            sb.plot_pca(data)


def test_a_probe_shades_each_token_by_its_output(extract, tmp_path):
    ds = extract(tmp_path, tiny.make_rows(30), all_tokens=True)
    probe = sb.fit_probe(ds, "label", layer=2, position="CC")
    two = ds.sel(trial=[7, 3], layer=0)
    tokens = sb.tokens(two, layers=[2]).values.reshape(-1, 32)
    odds = np.exp(tokens[~np.isnan(tokens[:, 0])] @ probe.weights[:, 0] + probe.intercept)
    assert Page(sb.shade_tokens(two, probe)).values == pytest.approx(odds / (1 + odds), rel=1e-3)
    assert repr(probe) == "Probe('label', classes=[0, 1], site='resid', layer=2, position='CC', method='linear')"


def test_an_effect_goes_to_its_own_token_and_text_stays_text(model):
    text = '<b onclick="x">café</b> &amp; 日本 $x$'
    trials = sb.tokenize(model, [{"text": "red"}, {"text": text}], template="{text}")
    effect = xr.DataArray([[0.0, 0.0], [-2, 1]], {"trial": [0, 1], "position": [2, 1]}, name="<i>")
    page = Page(sb.shade_tokens(trials.sel(trial=1), effect))
    assert page.tags == {"div", "span"} and "".join(each[0] for each in page.tokens) == "<bos>" + text
    np.testing.assert_equal(page.values, [np.nan, 1, -2, *[np.nan] * (int(trials.n_tokens[1]) - 3)])
    assert "background" not in page.tokens[0][2] and "#56b4e9" in page.tokens[2][2]
    for wrong, message in (
        (effect.assign_coords(trial=[5, 6]), "not of these trials"),
        (effect.assign_coords(prompt_id=("trial", ["a", "b"])), "not of these trials"),
        (effect.assign_coords(position=["CC", "PANL"]), "token numbers"),
        (effect.expand_dims(layer=[0, 1]), "select one layer"),
    ):
        with pytest.raises(sb.StreambankError, match=message):
            sb.shade_tokens(trials, wrong)
