import csv
import tracemalloc

import numpy as np
import pytest
import tiny
import xarray as xr
from sklearn.linear_model import LinearRegression, LogisticRegression, LogisticRegressionCV, Ridge, RidgeCV
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from stores import stop_after
from tiny import REAL

import streambank as sb
from streambank.activations import probing as analyses
from streambank.analysis.probing import descent, designs, folds, matrices
from streambank.confidence.demo import demo_questions

PENALTIES = 10.0 ** np.arange(7)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::sklearn.exceptions.ConvergenceWarning")


def dataset(x, **columns):
    x = np.asarray(x, np.float32)
    resid = x.reshape(len(x), 1, -1, x.shape[-1])
    return xr.Dataset(
        {"resid": (("trial", "layer", "position", "hidden"), resid)}, {k: ("trial", v) for k, v in columns.items()}
    )


def synthetic(trials, width, seed=0):
    draw = np.random.default_rng(seed)
    latent = draw.normal(size=(trials, 20))
    x = latent @ draw.normal(size=(20, width)) + 2 * draw.normal(size=(trials, width))
    x[:, :2] = 300 * x[:, :2] + 5000
    y = latent[:, 0] + 0.7 * draw.normal(size=trials)
    kinds = np.array(["a", "b", "c"])[(latent[:, :3] + draw.normal(size=(trials, 3))).argmax(1)]
    return dataset(x, y=y, label=y > 0.3, kind=kinds, extra=y + draw.normal(size=trials))


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    draw = np.random.default_rng(0)
    rows = [{"text": row["question"], "y": len(row["question"]) + 5 * draw.normal()} for row in demo_questions()]
    rows = [row | {"label": row["y"] > 36} for row in rows]
    out = tmp_path_factory.mktemp("real")
    return sb.extract(REAL["real-smollm2"], rows, layers=[12], all_tokens=False, dtype="float32", out=out).load()


@pytest.fixture(params=["real", "real and tall", (300, 20), (1500, 300), (300, 576), (700, 900)], ids=str)
def data(request):
    if isinstance(request.param, tuple):
        return synthetic(*request.param)
    found = request.getfixturevalue("real")
    return (
        found
        if request.param == "real"
        else found.isel(hidden=np.argsort(-abs(found.resid.values).max((0, 1, 2)))[:60])
    )


def by_sklearn(data, result, target, estimator, x=None):
    x, y, scores = data.resid.values[:, 0, 0].astype(float) if x is None else x, data[target].values, []
    for fold in result.fold.values:
        test = result.fold_id.values == fold
        fitted = estimator.fit(x[~test], y[~test])
        if y.dtype.kind == "f":
            scores.append(r2_score(y[test], fitted.predict(x[test])))
        else:
            two = len(set(y)) == 2
            outputs = fitted.decision_function(x[test]) if two else fitted.predict_proba(x[test])
            scores.append(roc_auc_score(y[test], outputs, multi_class="ovr"))
    return np.array(scores)


def scaled(estimator):
    return make_pipeline(StandardScaler(), estimator)


def exact_logistic(penalty):
    return LogisticRegression(C=1 / penalty, tol=1e-9, max_iter=5000, solver="newton-cg")


@pytest.mark.parametrize("penalty", [1, 1000])
def test_a_fixed_penalty_matches_scikit_learn(data, penalty):
    result = sb.probe(data, ["y", "label"], penalties=penalty).isel(layer=0, position=0)
    assert result.converged.all() and result.metric.values.tolist() == ["r2", "auroc"]
    for target, estimator in [("y", Ridge(penalty)), ("label", exact_logistic(penalty))]:
        expected = by_sklearn(data, result, target, scaled(estimator))
        assert float(result.score.sel(target=target)) == pytest.approx(expected.mean(), abs=1e-3)
        np.testing.assert_allclose(result.fold_score.sel(target=target), expected, atol=3e-3)


def test_tuned_scores_are_as_good_as_scikit_learns(data):
    result = sb.probe(data, ["y", "label"]).isel(layer=0, position=0)
    ridge = by_sklearn(data, result, "y", scaled(RidgeCV(PENALTIES)))
    logistic = by_sklearn(
        data, result, "label", scaled(LogisticRegressionCV(Cs=1 / PENALTIES, cv=3, scoring="roc_auc"))
    )
    assert float(result.score[0]) == pytest.approx(ridge.mean(), abs=1e-3)
    assert float(result.score[1]) > logistic.mean() - 0.01


def test_a_search_of_the_penalties_ends_where_trying_them_all_does(monkeypatch):
    data, penalties = synthetic(640, 500), np.geomspace(1, 1e7, 22)
    x, draw = data.resid.values[:, 0, 0].astype(float), np.random.default_rng(0)
    # The outlier moves the best penalty far, and the first fold does not train on it.
    targets = {
        "y": data.y.values,
        "outlier": data.y.values + 60 * (np.arange(640) == 0),
        "noise": draw.normal(size=640),
    }
    data, tried, factorise = dataset(x, fold=np.arange(640) % 5, **targets), [], designs.inverse_cholesky
    monkeypatch.setattr(designs, "inverse_cholesky", lambda *args: tried.append(len(args[1])) or factorise(*args))
    for name, y in targets.items():
        found = sb.probe(data, name, folds="fold", penalties=penalties).penalty.values.ravel()
        trains = [data.fold.values != fold for fold in range(5)]
        assert found.tolist() == [scaled(RidgeCV(penalties)).fit(x[own], y[own])[-1].alpha_ for own in trains]
    assert 3 * 22 < tried.count(512) < 3 * 22 * 5 / 2


def test_tuning_on_few_trials_is_as_good_on_average():
    """With 120 trials, the draw of the inner folds alone moves either side's AUROC by 0.02."""
    theirs, gaps = scaled(LogisticRegressionCV(Cs=1 / PENALTIES, cv=3, scoring="roc_auc")), []
    for data in (synthetic(120, 400, seed) for seed in range(6)):
        result = sb.probe(data, "label")
        gaps.append(result.score.item() - by_sklearn(data, result, "label", theirs).mean())
    assert np.mean(gaps) > -0.005


@pytest.mark.parametrize("shape", [(300, 20), (120, 400)])
def test_many_classes_and_unpenalised_covariates(shape):
    data = synthetic(*shape)
    result = sb.probe(data, ["kind", "y", "label"], covariates=["extra"], penalties=100).isel(layer=0, position=0)
    assert float(result.score[0]) == pytest.approx(
        by_sklearn(data, result, "kind", scaled(exact_logistic(100))).mean(), abs=1e-3
    )
    both = np.column_stack([data.extra, data.resid.values[:, 0, 0]])
    for target, joint, alone in [
        ("y", Ridge(100), LinearRegression()),
        ("label", exact_logistic(100), exact_logistic(1e-9)),
    ]:
        freed = make_pipeline(StandardScaler(), FunctionTransformer(lambda z: z * np.r_[1e3, np.ones(shape[1])]), joint)
        found = result.sel(target=target)
        assert float(found.joint_score) == pytest.approx(by_sklearn(data, result, target, freed, both).mean(), abs=1e-3)
        assert float(found.baseline_score) == pytest.approx(
            by_sklearn(data, result, target, alone, both[:, :1]).mean(), abs=1e-3
        )


@pytest.mark.parametrize("shape", [(90, 12), (60, 80)])
def test_the_ridge_penalty_minimises_leave_one_group_out_error(shape):
    data = synthetic(*shape).assign_coords(pair=("trial", np.random.default_rng(0).integers(30, size=shape[0])))
    penalties = np.geomspace(0.3, 3000, 25)
    z, y, pair = (
        StandardScaler().fit_transform(data.resid.values[:, 0, 0].astype(float)),
        data.y.values,
        data.pair.values,
    )

    def error(penalty):
        return sum(
            ((Ridge(penalty).fit(z[pair != g], y[pair != g]).predict(z[pair == g]) - y[pair == g]) ** 2).sum()
            for g in set(pair)
        )

    assert sb.fit_probe(data, "y", groups="pair", penalties=penalties).penalty == min(penalties, key=error)


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("ids", [True, False])
def test_noise_scores_at_chance_even_when_rows_repeat(copies, ids):
    draw = np.random.default_rng(0)
    data = dataset(draw.normal(size=(300, 400)), y=draw.normal(size=300), label=draw.random(300) < 0.5)
    data = (data.assign_coords(prompt_id=("trial", np.arange(300))) if ids else data).isel(trial=[*range(300)] * copies)
    score = sb.probe(data, ["y", "label"]).score.values.ravel()
    assert -0.06 < score[0] < 0.02 and abs(score[1] - 0.5) < 0.08


def test_planted_variance_is_recovered():
    draw = np.random.default_rng(0)
    own, shared, other, noise = draw.normal(size=(4, 4000))
    y = 0.3**0.5 * own + 0.2**0.5 * (shared + other) + 0.3**0.5 * noise
    sites = [np.column_stack([part, shared, draw.normal(size=(4000, 30))]) for part in (own, other)]
    data = dataset(np.stack(sites, 1), y=y, shared=shared, other=other).assign_coords(position=["CC", "PANL"])
    for options in ({"covariates": ["shared", "other"]}, {"against": "PANL"}):
        found = sb.probe(data, "y", **options).sel(layer=0, position="CC")
        assert [float(found[name]) for name in ("unique", "shared", "baseline_unique")] == pytest.approx(
            [0.3, 0.2, 0.2], abs=0.03
        )
        assert found.unique_low < found.unique < found.unique_high
    assert float(sb.probe(data, "y", covariates=["shared", "other"]).unique.sel(layer=0, position="PANL")) < 0


def test_shuffles_give_p_values_corrected_over_the_grid():
    draw = np.random.default_rng(0)
    x = draw.normal(size=(200, 6, 10))
    data = dataset(x, y=x[:, 2, 0] + draw.normal(size=200), label=x[:, 2, 1] + draw.normal(size=200) > 0)
    result = sb.probe(data, ["y", "label"], shuffles=19).isel(layer=0)
    assert result.p_value[2].values.tolist() == [0.05, 0.05] and (result.p_value.drop_isel(position=2) > 0.05).all()
    assert result.null_score.mean(["position", "shuffle"]).values == pytest.approx([0, 0.5], abs=0.06)
    np.testing.assert_allclose(result.score, sb.probe(data, ["y", "label"]).score[0], atol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_groups_whole_and_classes_even(seed):
    draw = np.random.default_rng(seed)
    keys, strata = draw.integers(600, size=(2, 300)), draw.random(300) < 0.2
    groups = folds.link(list(keys), 300)
    assigned = folds.assign_folds(groups, strata, 5, seed)
    assert all(len(set(assigned[key == value])) == 1 for key in keys for value in key)
    assert np.ptp(np.bincount(assigned[strata])) <= 2 and np.ptp(np.bincount(assigned)) <= 4
    labels = draw.normal(size=300)[groups]
    for shuffled in folds.shuffles(labels, groups, assigned, 3, seed).T:
        assert all(len(set(shuffled[groups == group])) == 1 for group in groups) and (shuffled != labels).mean() > 0.8


def test_a_position_that_is_the_same_in_every_trial_scores_chance(ds):
    """Even when rounding differs between the classes, as it can after an append."""
    noisy = ds.assign(resid=ds.resid * (1 + 1e-3 * ds.label)).sel(position=["tokens[0]"], layer=[1])
    for data in (noisy, ds.sel(position=["tokens[0]"], layer=[1]).reset_coords()[["resid", "label", "size"]]):
        score = sb.probe(data, ["label", "size"]).score.values.ravel()
        assert score[0] == 0.5 and -0.1 < score[1] <= 0


def test_missing_labels_are_left_out_and_text_labels_are_read():
    data = synthetic(200, 10).assign_coords(fold=("trial", np.arange(200) % 4))
    text = np.where(np.arange(200) < 30, "NA", data.y.values.astype(str))
    truth = np.where(data.label, "TRUE", "false")
    result = sb.probe(data.assign_coords(text=("trial", text), truth=("trial", truth)), ["text", "truth"], folds="fold")
    assert result.n.values.tolist() == [170, 200] and result.prediction.isnull().sum() == 30
    expected = [
        sb.probe(data.isel(trial=slice(30, None)), "y", folds="fold").score.item(),
        sb.probe(data, "label", folds="fold").score.item(),
    ]
    assert result.score.values.ravel() == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("message", "target", "options"),
    [
        ("constant", np.ones(50), {}),
        ("missing", np.full(50, np.nan), {}),
        ("too rare", np.arange(50) < 3, {}),
        ("infinite", np.r_[np.inf, np.arange(49)], {}),
        ("mostly numbers", np.array(["0,15", "0,55", "0,95", "1", "0"] * 10), {}),
        ("#DIV/0!", np.array(["#DIV/0!", *map(str, range(49))]), {}),
        ("positive", np.arange(50.0), {"penalties": [0]}),
        ("no per-trial column", np.arange(50.0), {"covariates": ["nothing"]}),
        ("would leak", np.arange(50.0), {"folds": "kind", "groups": "label"}),
        ("Can't make 5 folds", np.arange(50.0), {"groups": "label"}),
    ],
)
def test_refusals(message, target, options):
    with pytest.raises(sb.StreambankError, match=message):
        sb.probe(synthetic(50, 5).assign_coords(target=("trial", target)), "target", **options)


def test_non_convergence_is_never_silent(monkeypatch, caplog):
    monkeypatch.setattr(descent, "MOST_STEPS", 1)
    assert not sb.probe(synthetic(100, 20), "label", penalties=1).converged.any()
    assert "did not converge" in caplog.text


def test_a_tall_cell_is_spilled_and_gives_the_same_scores(monkeypatch):
    data = synthetic(12_000, 400).assign_coords(prompt_id=("trial", np.arange(12_000)))
    options = {"penalties": [10, 1e4], "folds": 2, "against": {"position": 0}}
    expected = sb.probe(data, ["y", "label"], **options)
    monkeypatch.setattr(matrices, "SPILL_BYTES", 1000)
    monkeypatch.setattr(matrices, "BLOCK_BYTES", 1 << 19)
    tracemalloc.start()
    found = sb.probe(data, ["y", "label"], **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.75 * data.resid.nbytes
    np.testing.assert_allclose(found.score, expected.score, atol=2e-3)


@pytest.mark.parametrize("shape", [(200, 20), (100, 150)])
def test_the_solvers_give_the_same_on_torch(shape, monkeypatch):
    import torch

    data = synthetic(*shape).assign_coords(pair=("trial", np.arange(shape[0]) // 2))
    expected = sb.probe(data, ["y", "label"], covariates=["extra"], groups="pair")
    monkeypatch.setattr(analyses, "_device", lambda *_: "cuda" if torch.cuda.is_available() else "cpu")
    np.testing.assert_allclose(
        sb.probe(data, ["y", "label"], covariates=["extra"], groups="pair").unique, expected.unique, atol=2e-3
    )


def test_a_grid_resumes_and_exports(ds, tmp_path, monkeypatch):
    ds = ds.sel(layer=[0, 3], position=["PANL", "CC"]).assign_coords(position=["=1+1", "$a$"])
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        stop_after(patch, 1)
        sb.probe(ds, "size", out=tmp_path / "out", workers=1)
    with pytest.raises(sb.StreambankError, match="activations"):
        sb.probe(ds * 2, "size", out=tmp_path / "out")
    result = sb.probe(ds, "size", out=tmp_path / "out")
    xr.testing.assert_allclose(result.score, sb.probe(ds, "size").score)
    assert result.score.dims == ("layer", "position") and int(result.n) == 200
    sb.to_csv(result, tmp_path / "scores.csv")
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert [row["position"] for row in rows] == ["'=1+1", "$a$"] * 2
    assert [float(row["score"]) for row in rows] == pytest.approx(result.score.values.ravel())
    np.testing.assert_array_equal(sb.plot(result).axes[0].lines[1].get_ydata(), result.score[:, 1])
    np.testing.assert_array_equal(
        sb.plot(result, kind="heatmap", path=tmp_path / "map.png").axes[0].images[0].get_array(), result.score
    )


@pytest.mark.parametrize(
    ("target", "estimator"), [("y", Ridge(30)), ("label", exact_logistic(30)), ("kind", exact_logistic(30))]
)
def test_a_fitted_probe(target, estimator, tmp_path):
    data = synthetic(260, 300)
    train, test = data.isel(trial=slice(200)), data.isel(trial=slice(200, None))
    sb.fit_probe(train, target, penalties=30).save(tmp_path / "probe.safetensors")
    probe, x = sb.Probe.load(tmp_path / "probe.safetensors"), test.resid.values[:, 0, 0].astype(float)
    theirs = scaled(estimator).fit(train.resid.values[:, 0, 0].astype(float), train[target].values)
    method = "predict" if target == "y" else "predict_proba"
    np.testing.assert_allclose(getattr(probe.to_sklearn(), method)(x), getattr(theirs, method)(x), atol=2e-3)
    np.testing.assert_allclose(
        np.atleast_2d(probe.direction), np.atleast_2d(theirs[1].coef_) / theirs[0].scale_, atol=1e-4
    )
    if target == "label":
        assert probe.score(test) == pytest.approx(roc_auc_score(test.label, probe.predict(test)))
        assert probe.score(test.assign_coords(label=~test.label)) == pytest.approx(1 - probe.score(test))


def test_a_difference_of_means_probe_steers(ds):
    probe = sb.fit_probe(ds, "label", layer=-2, position="PANL", method="mean_difference")
    vectors = sb.steering_vectors(ds.sel(trial=ds.label == 1), ds.sel(trial=ds.label == 0))
    results = [
        sb.sweep(ds.isel(trial=[0]), sb.Steer(v), layers=[2], positions=["PANL"], readout=tiny.CHOICES)
        for v in (probe.direction, vectors)
    ]
    np.testing.assert_allclose(results[0].logits, results[1].logits, atol=1e-4)
    assert results[0].overlap.all() and probe.score(ds, keep_training=True) > 0.5


def test_span_means(ds):
    few = ds.isel(trial=slice(150, 90, -1))
    means, view = sb.span_means(few, ["question", "answer"]), sb.tokens(few)
    inside = (view.token >= few.span_start.sel(span="answer")) & (view.token < few.span_stop.sel(span="answer"))
    np.testing.assert_allclose(means.resid.sel(position="answer"), view.where(inside).mean("token"), atol=1e-5)
    assert sb.probe(means, "size").score.shape == (4, 2)


def test_calibration():
    found = sb.calibration([0.95, 0.95, 0.35, 0.3, 1.0, np.nan], [1, 0, 0, 1, 1, 1])
    assert float(found.ece) == pytest.approx((3 * abs(2.9 / 3 - 2 / 3) + 2 * abs(0.325 - 0.5)) / 5)
    assert float(found.auroc) == pytest.approx(roc_auc_score([1, 0, 0, 1, 1], [0.95, 0.95, 0.35, 0.3, 1]))
    assert sb.plot(found).axes[0].get_title().endswith("n = 5")
    with pytest.raises(sb.StreambankError, match="percentages"):
        sb.calibration([95], [1])
