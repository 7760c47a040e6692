"""What every plot promises: its tokens' text, the user's text as text, 95% intervals, chance, and the caller's axes."""

import io
import warnings
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import tiny
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats

import streambank as sb


def drawn_text(figure):
    """Every text as it is drawn, outside streambank's own style. A glyph that is missing is an error."""
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.simplefilter("error")
        figure.savefig(buffer := io.BytesIO(), format="svg")
    return [each.text for each in ElementTree.fromstring(buffer.getvalue()).iterfind(".//{*}text")]


def scores(metric="auroc", position=("a", "b")):
    values = np.linspace(0.4, 0.9, 2 * len(position)).reshape(2, -1)
    coords = {"layer": [0, 1], "position": list(position), "target": "label", "metric": metric}
    return xr.Dataset({"score": (("layer", "position"), values)}, coords)


def ticks(ax):
    return [label.get_text() for label in ax.get_xticklabels()]


def test_a_sweep_of_each_token_is_drawn_with_their_text(model):
    rows = [{"a": a, "b": b} for a, b in [("red", "stone"), ("red", "cloud"), ("blue", "horse river")]]
    trials = sb.tokenize(model, rows, template="Answer: {a} {b}\n")
    result = sb.sweep(trials, sb.Replace(0), layers=[0, 1], positions="each", readout=tiny.CHOICES)
    labelled = sb.label_tokens(result, trials)
    expected = ["<bos> (0)", "Answer (1)", ": (2)", "red / blue (3)", "{b} (4)", "\\n / river (5)", "\\n (6)"]
    assert ticks(sb.plot(labelled).axes[0]) == expected
    assert ticks(sb.plot(labelled.logit_diff_change.isel(position=[3, 1])).axes[0]) == [expected[3], expected[1]]
    assert sb.plot(labelled.sel(position=3)).axes[0].get_title() == expected[3]
    with pytest.raises(sb.StreambankError, match="not of these trials"):
        sb.label_tokens(result, trials.sel(trial=[0]))


@pytest.mark.parametrize("method", ["exact", "gradient", "screen"])
def test_a_sweep_stores_its_tokens_text(model, method, tmp_path):
    trials = sb.tokenize(model, [{"a": "red"}, {"a": "blue"}], template="Answer: {a}")
    options = {"layers": [0, 1], "positions": "each", "readout": tiny.CHOICES, "method": method}
    results = [sb.sweep(trials, sb.Replace(0), out=out, **options) for out in (None, tmp_path, tmp_path)]
    for result in [*results, sb.open(tmp_path), sb.metrics(sb.open(tmp_path).isel(trial=[0]))]:
        assert ticks(sb.plot(result).axes[0]) == ["<bos> (0)", "Answer (1)", ": (2)", "red / blue (3)"]


def test_a_token_with_part_of_a_character_is_named_for_all_of_it(models, tmp_path):
    """GPT-2 spells the letter in two tokens. The emoji take three each, and begin alike."""
    rows, name = [{"food": each} for each in "🍣🍕🍜"], models("real-gpt2")
    options = {"template": "Eat ŋ {food}", "positions": ["tokens[-1]"], "layers": [0], "sites": ["pattern"]}
    ds = sb.extract(name, rows, out=tmp_path, **options)
    expected = ["Eat", " ŋ", " ŋ", " 🍣", " 🍣", " 🍣"]
    assert sb.attention(ds.sel(trial=0)).token_text.values.tolist() == expected
    for trials, food in [([0], " 🍣"), ([0, 1], " 🍣 / 🍕"), ([0, 1, 2], "{food}")]:
        labelled = sb.label_tokens(scores(position=range(6)), ds.sel(trial=trials))
        assert labelled.token_text.values.tolist() == [*expected[:3], *[food] * 3]


def test_tokens_on_both_sides_of_a_gap_do_not_spell_another_character(models, tmp_path):
    options = {"template": "Eat {food}", "positions": ["tokens[-1]"], "layers": [0], "sites": ["pattern"]}
    one = sb.extract(models("real-gpt2"), [{"food": "🍣 😀"}], out=tmp_path, **options).sel(trial=0)
    assert sb.attention(one.isel(token=[1, 2, 5])).token_text.values.tolist() == [" \ufffd", "\ufffd", "\ufffd"]
    assert sb.attention(one.isel(token=[0, 4, 5])).token_text.values.tolist() == ["Eat", " 😀", " 😀"]


def test_a_tiny_share_of_the_probability_is_written_without_an_exponent():
    shares = {"clean_mean_choice_prob": 0.771, "mean_choice_prob": ("layer", [2.7e-7, 0.84])}
    note = sb.plot(scores().assign(shares)).get_supxlabel()
    assert note == "The choices hold 77% of the probability unedited, and under 0.01% to 84% edited."


def test_probes_and_the_lens_name_tokens_from_either_end(extract, tmp_path):
    ds = extract(tmp_path, tiny.make_rows(20), positions=["tokens[1]", "tokens[12]", "tokens[-2]"], layers=[2, 3])
    different = len(set(ds.token_id.values[:, 12]))
    expected = ["Question", f"{different} different", "Confidence"]
    assert sb.logit_lens(ds).token_text.values.tolist() == expected
    assert sb.label_tokens(scores(position=ds.position.values), ds).token_text.values.tolist() == expected
    with pytest.raises(sb.StreambankError, match="not token numbers"):
        sb.label_tokens(scores(), ds)


def test_every_token_of_a_long_prompt_is_named():
    result = scores(position=range(120)).assign_coords(token_text=("position", ["word"] * 120))
    assert len(ticks(sb.plot(result).axes[0])) == 120


@pytest.mark.parametrize("kind", ["lines", "heatmap", "bars"])
def test_users_text_stays_text_on_their_own_axes(kind):
    given = {r"$\nosuch$": r"$\nosuch$", r"a\$b$": r"a\$b$", "_é\n日": r"_é\n\u65e5"}
    result, ax = scores(position=given).assign_coords(target="$x^$"), Figure().subplots()
    sb.plot(result.isel(layer=0) if kind == "bars" else result, kind=kind, ax=ax)
    texts = [text.strip() for text in drawn_text(ax.figure)]
    assert set(given.values()) <= set(texts) and any(text.startswith("AUROC for $x^$") for text in texts)


def test_an_auroc_has_its_chance_level_in_every_form():
    def chance_lines(ax):
        return [line for line in ax.lines if line.get_label() == "chance"]

    assert [line.get_ydata()[0] for line in chance_lines(sb.plot(scores()).axes[0])] == [0.5]
    assert [line.get_xdata()[0] for line in chance_lines(sb.plot(scores().score.isel(layer=0)).axes[0])] == [0.5]
    assert not chance_lines(sb.plot(scores("r2")).axes[0])
    for figure in (sb.plot(scores(), kind="heatmap"), sb.plot(scores().rename(layer="train", position="test"))):
        assert figure.axes[0].images[0].norm(0.5) == pytest.approx(0.5) and "chance" in figure.axes[1].get_ylabel()


def test_standard_errors_are_drawn_as_a_95_percent_interval():
    result = xr.Dataset({"cost": ("layer", [1.0, 2]), "cost_se": ("layer", [0.1, 0.1])}, {"layer": [0, 1]})
    figure = sb.plot(result, "cost")
    heights = figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]
    assert heights.max() == pytest.approx(stats.norm.ppf(0.975, 2, 0.1)) and "95%" in figure.get_supxlabel()
    assert "too few" in sb.plot(result.assign(cost_se=result.cost_se * np.nan), "cost").get_supxlabel()


def test_a_flat_panel_does_not_cut_off_one_that_shares_its_axis():
    coords = {"layer": [0, 1], "position": ["flat", "steep"], "strength": [1.0, 2.0]}
    values = xr.DataArray(np.zeros((2, 2, 2)), coords, name="cost")
    values[1, 1] = 3
    assert sb.plot(values).axes[1].get_ylim()[1] >= 3


def test_a_calibrations_auroc_interval_covers_with_few_wrong_answers():
    """A Wald interval has no width at an AUROC of 1, which one draw in five has here."""
    random, correct = np.random.default_rng(0), np.arange(12) >= 2
    draws = [sb.calibration(stats.norm.cdf(random.normal(1.2 * correct)), correct) for _ in range(150)]
    true = stats.norm.cdf(1.2 / 2**0.5)
    assert np.mean([each.auroc_low <= true <= each.auroc_high for each in draws]) > 0.93
    assert any(each.auroc == 1 for each in draws)
