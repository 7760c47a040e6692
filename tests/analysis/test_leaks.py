"""Related trials: how they are found, and that no probe learns one from another."""

import numpy as np
import pytest
import tiny
import xarray as xr
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import streambank as sb
from streambank.analysis.groups import group_ids
from streambank.analysis.prefixes import stretch_keys


def prompts(*spans, width=120, **columns):
    """Trials whose spans are four copies of these numbers. Each span's last token has noise that its prefix decides."""
    ids = np.repeat(np.stack(spans, 1), 4, 1)
    stops = np.tile(4 * np.arange(1, len(spans) + 1), (len(ids), 1))
    resid = [[np.random.default_rng([stop, *row[:stop]]).normal(size=width) for stop in stops[0]] for row in ids]
    names = [f"s{i}" for i in range(len(spans))]
    coords = {
        "token_id": (("trial", "token"), ids),
        "n_tokens": ("trial", stops[:, -1]),
        "span_start": (("trial", "span"), stops - 4),
        "span_stop": (("trial", "span"), stops),
        "token_index": (("trial", "position"), stops - 1),
        "prompt_id": ("trial", np.array(["-".join(map(str, row)) for row in ids], object)),
        "trial": np.arange(len(ids)),
    }
    coords |= {"span": names, "position": names} | {name: ("trial", each) for name, each in columns.items()}
    return xr.Dataset({"resid": (("trial", "position", "hidden"), np.float32(resid))}, coords)


TRIAL = np.arange(180)
QUESTION = TRIAL // 3
COIN = (np.random.default_rng(0).random(60) < 0.5)[QUESTION]


def same_partition(a, b):
    return len(set(zip(a, b))) == len(set(a)) == len(set(b))


@pytest.mark.parametrize("seed", range(3))
def test_keys_are_equal_just_where_the_tokens_are(seed):
    draw = np.random.default_rng(seed)
    ids, start = draw.integers(2, size=(300, 9)), draw.integers(5, size=(300, 1))
    stop = start + draw.integers(1, 5, size=(300, 1))
    data = xr.Dataset(coords={"token_id": (("trial", "token"), ids), "n_tokens": ("trial", np.full(300, 9))})
    texts = [tuple(row[a:b]) for row, (a,), (b,) in zip(ids, start, stop)]
    assert same_partition(stretch_keys(data, start, stop)[:, 0], texts)


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ((QUESTION, TRIAL), QUESTION),
        ((TRIAL == 0, QUESTION, TRIAL), QUESTION),  # a prefix that nearly all share
        ((TRIAL % 4, TRIAL), TRIAL),  # a factor with a handful of levels
        ((TRIAL % 3, QUESTION), QUESTION),  # each question under three personas
        ((TRIAL, TRIAL % 2), TRIAL),
        ((QUESTION[:24], TRIAL[:24]), QUESTION[:24]),
    ],
)
def test_default_groups(spans, expected):
    assert same_partition(group_ids(prompts(*spans, width=1)), expected)


def test_named_groups_replace_the_default():
    data = prompts(QUESTION, TRIAL, width=1, topic=TRIAL % 20, one=0 * TRIAL)
    assert same_partition(group_ids(data, "topic"), TRIAL % 20) and same_partition(group_ids(data, []), TRIAL)
    with pytest.raises(sb.StreambankError, match="one group"):
        group_ids(data, "one")


@pytest.mark.parametrize("groups", [None, []])
@pytest.mark.parametrize("tokens", [True, False])
def test_a_label_of_the_question_is_not_learnt_from_its_other_answers(groups, tokens):
    data = prompts(TRIAL < 3, TRIAL % 180 // 90, QUESTION, TRIAL, coin=COIN, sign=TRIAL % 2)
    data.resid[:, -1, 0] += 9 * data.sign
    data = data if tokens else data.drop_vars(["token_id", "token_index"])
    result = sb.probe(data, ["coin", "sign"], groups=groups, penalties=10).isel(layer=0)
    assert abs(result.score.sel(position="s2", target="coin") - 0.5) < 0.2
    assert abs(result.score.sel(position="s0", target="coin") - 0.5) < 0.05
    assert result.score.sel(position="s3", target="sign") > 0.9
    assert result.score.sel(position="s1").isnull().all() == tokens  # three prefixes can't fill five folds
    folds = result.fold_id.broadcast_like(result.position).sel(position="s2").values
    assert (folds.reshape(60, 3) == folds[::3, None]).all()


def test_a_baseline_site_and_a_column_of_folds_do_not_leak():
    data = prompts(QUESTION, TRIAL, coin=COIN, part=TRIAL % 3)
    assert (sb.probe(data, "coin", against="s0", groups=[], penalties=10).baseline_score < 0.7).all()
    with pytest.raises(sb.StreambankError, match="would leak"):
        sb.probe(data.sel(position=["s0"]), "coin", folds="part")


def test_a_target_that_names_the_family_can_still_be_probed_later():
    data = prompts(TRIAL % 15, TRIAL, width=15, subject=(TRIAL % 15).astype(str)).sel(position=["s1"])
    data.resid[:, 0] += 9 * np.eye(15)[TRIAL % 15]
    assert sb.probe(data, "subject", kind="classes", penalties=10).score.item() > 0.99


def test_a_fitted_probe_is_tuned_and_scored_without_what_it_saw(tmp_path):
    data = prompts(QUESTION, TRIAL, y=np.random.default_rng(1).normal(size=60)[QUESTION])
    train = data.isel(trial=(TRIAL < 120) & (TRIAL % 3 > 0))
    assert sb.fit_probe(train, "y", position="s0", groups=[]).penalty > 1  # a leak would choose the least
    sb.fit_probe(train, "y", position="s0", penalties=1).save(tmp_path / "probe.safetensors")
    probe = sb.Probe.load(tmp_path / "probe.safetensors")
    found = probe.score(data)
    assert found == pytest.approx(r2_score(data.y[120:], probe.predict(data)[120:]))
    assert (found.attrs["n"], found.attrs["n_training"]) == (60, 120) and probe.score(train, keep_training=True) > 0.9
    with pytest.raises(sb.StreambankError, match="trained on all"):
        probe.score(train)


def test_stored_trials_do_not_leak_in_any_form(extract, tmp_path):
    rows = [row | {"question": tiny.make_rows(30)[i // 3]["question"]} for i, row in enumerate(tiny.make_rows(90))]
    ds = extract(tmp_path / "acts", rows, positions=["question[-1]"], layers=[2]).assign_coords(
        coin=("trial", COIN[:90])
    )
    for data in (ds, ds.resid * 2, sb.span_means(ds, ["question"])):
        folds = sb.probe(data, "coin", groups=[], penalties=10).fold_id.values
        assert (folds.reshape(30, 3) == folds[::3, None]).all()


def test_a_transfer_matrix_equals_scikit_learn_on_shared_folds():
    draw = np.random.default_rng(0)
    first = prompts(QUESTION, TRIAL, width=8).sel(position=["s1"]).assign_coords(model_id="a")
    first.coords["y"] = "trial", first.resid.values[:, 0, 0] + draw.normal(size=180)
    second = first.assign(resid=first.resid * np.float32([-1, *[1] * 7])).isel(trial=slice(179, 29, -1))
    sets = {"early": first, "late": second.assign_coords(model_id="b")}
    with pytest.raises(sb.StreambankError, match="allow_other_model"):
        sb.probe_transfer(sets, "y")
    result = sb.probe_transfer(sets, "y", penalties=5, allow_other_model=True)
    folds = dict(zip(sets, np.split(result.fold_id.values, [180])))
    assert (folds["early"][:29:-1] == folds["late"]).all() and result.attrs["other_model"]
    for (i, j, fold), found in np.ndenumerate(result.fold_score[0, 0]):
        train, test = list(sets)[i], list(sets)[j]
        train, test = sets[train].isel(trial=folds[train] != fold), sets[test].isel(trial=folds[test] == fold)
        fitted = make_pipeline(StandardScaler(), Ridge(5)).fit(train.resid[:, 0], train.y)
        assert found == pytest.approx(fitted.score(test.resid[:, 0], test.y), abs=1e-3)
    np.testing.assert_array_equal(sb.plot(result).axes[0].images[0].get_array(), result.score[0, 0])


def test_transfer_between_groups_of_one_dataset_does_not_leak():
    result = sb.probe_transfer(prompts(QUESTION, TRIAL, coin=COIN, form=TRIAL % 3), "coin", by="form", penalties=10)
    assert result.train.values.tolist() == ["0", "1", "2"] and (result.score < 0.75).all()


def test_every_token_of_a_span_is_a_trial_and_folds_go_by_prompt(ds):
    few = ds.isel(trial=slice(90, 30, -1), layer=[1])
    start, stop = (few[name].sel(span="question").values for name in ("span_start", "span_stop"))
    marks = [[None, *range(b - a - 1)] for a, b in zip(start, stop)]
    tokens, view = sb.span_tokens(few, "question", odd=few.token_id % 2, place=marks), sb.tokens(few).values
    np.testing.assert_array_equal(
        tokens.resid[:, 0, 0], np.vstack([row[0, a:b] for row, a, b in zip(view, start, stop)])
    )
    assert tokens.resid.chunks and (tokens.odd == tokens.span_token_id % 2).all()
    result = sb.probe(tokens, ["place", "odd"], penalties=10)
    assert result.n.values.tolist() == [tokens.sizes["trial"] - 60, tokens.sizes["trial"]]
    assert len(set(zip(tokens.source_trial.values, result.fold_id.values))) == 60
    with pytest.raises(sb.StreambankError, match="one for each token"):
        sb.span_tokens(few, "question", place=[[1]] * 60)
