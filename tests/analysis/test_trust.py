"""Massive trials, provenance, resumed probes, intervals, memory and interruption."""

import inspect
import signal
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray as xr
from threadpoolctl import threadpool_info

import streambank as sb
from benchmarks import coverage
from streambank.analysis.probing.grid import ProbeGrid
from streambank.analysis.sites import as_dataset
from streambank.analysis.vectors import overlap, source_models
from streambank.layers import layer_label
from streambank.workers.executors import local_tasks
from streambank.workers.executors.placement import Placement
from streambank.workers.executors.scheduler import Job


def trials(count=60, width=6, seed=0, model="m"):
    draw = np.random.default_rng(seed)
    x = draw.normal(size=(count, 1, 2, width)).astype(np.float32)
    y, number = x[:, 0, :, 0].sum(1) + 0.3 * draw.normal(size=count), np.arange(count)
    columns = {"y": y, "high": y > 0, "level": np.digitize(y, [-0.6, 0.6]), "other": draw.normal(size=count)}
    columns |= {"pair": number // 2, "part": number % 5, "trial": number, "model_id": [model] * count}
    columns["prompt_id"] = np.array([f"p{seed}-{i}" for i in number], object)
    coords = {name: ("trial", values) for name, values in columns.items()} | {"position": ["a", "b"]}
    return xr.Dataset({"resid": (("trial", "layer", "position", "hidden"), x)}, coords)


def with_massive(data, rows):
    data = data.copy(deep=True)
    data.resid[rows, 0, 1] *= 300
    return data


def test_a_massive_trial_is_left_out_of_probes_at_its_site():
    plain = trials()
    data, rest, options = with_massive(plain, [7]), plain.drop_isel(trial=7), {"folds": "part", "penalties": 1}
    result = sb.probe(data, "y", **options)
    assert result.attrs["massive_trials"] == [7] and np.argwhere(result.massive.values).tolist() == [[0, 1, 7]]
    expected = [sb.probe(plain, "y", **options).score[0, 0], sb.probe(rest, "y", **options).score[0, 1]]
    np.testing.assert_allclose(result.score[0], expected)
    assert sb.probe(data, "y", keep_massive=True, **options).score[0, 1] < 0
    np.testing.assert_allclose(*(sb.probe(each, "y", against="b", **options).unique for each in (data, rest)))
    for method in ("linear", "mean_difference"):
        probe, wanted = (sb.fit_probe(each, "high", position="b", method=method, penalties=1) for each in (data, rest))
        np.testing.assert_allclose(probe.weights, wanted.weights)
    fresh = trials(seed=1)
    assert probe.massive_trials == [7] and probe.score(with_massive(fresh, [0])) == probe.score(
        fresh.drop_isel(trial=0)
    )
    assert not sb.probe(with_massive(plain, slice(20)), "y").massive.any()  # a third of them is a population


@pytest.mark.parametrize("lazy", [False, True])
def test_a_massive_trial_is_left_out_of_means_and_vectors(lazy):
    data = with_massive(trials(), [7])
    x, data = data.resid.values[:, 0].copy(), data.chunk(trial=16) if lazy else data
    np.testing.assert_allclose(sb.mean_activations(data, keep_massive=True)[0], x.mean(0), atol=1e-5)
    x[7, 1] = np.nan
    np.testing.assert_allclose(sb.mean_activations(data)[0], np.nanmean(x, 0), atol=1e-5)
    vectors = sb.steering_vectors(data.isel(trial=slice(20)), data.isel(trial=slice(20, None)))
    np.testing.assert_allclose(vectors[0], np.nanmean(x[:20], 0) - x[20:].mean(0), atol=1e-5)
    assert vectors.attrs["massive_trials"] == [7]


def test_controls_have_the_real_vectors_norm_and_survive_a_file(tmp_path):
    data = trials()
    sides = data.sel(trial=data.high), data.sel(trial=~data.high)
    vectors = sb.steering_vectors(*sides, shuffles=5, groups="pair")
    np.testing.assert_allclose(vectors[0], sb.steering_vectors(*sides), rtol=1e-5)
    norms = np.linalg.norm(vectors, axis=-1)
    np.testing.assert_allclose(norms, np.broadcast_to(norms[0], norms.shape), rtol=1e-5)
    assert vectors.control.values.tolist() == [False] + [True] * 5 and len(np.unique(vectors[:, 0, 0, 0])) == 6
    sb.save_vectors(vectors, tmp_path / "v.safetensors")
    xr.testing.assert_identical(sb.load_vectors(tmp_path / "v.safetensors"), vectors)
    assert not vectors.equals(sb.steering_vectors(*sides, shuffles=5, groups="pair", seed=1))


def test_overlap_after_arithmetic_is_right_or_unknown():
    data = trials()
    a, b, c = (sb.mean_activations(data.isel(trial=slice(at, at + 10))) for at in (0, 10, 20))
    stack, ids = xr.concat([a, b], "vector"), data.prompt_id.values
    for vectors, count in [(2 * a, 10), (a - b, 20), (c + (a - b), 30), (stack, 20), (stack[1], 10)]:
        assert overlap(vectors, ids).sum() == count and not overlap(vectors, ids[30:]).any()
    for vectors in (stack[0] - stack[1], xr.concat([a - c, b - c], "vector"), (a - b).drop_attrs(), a.values):
        assert overlap(vectors, ids[10:20]) is None
    assert source_models(a - sb.mean_activations(trials(model="other"))) == {"m", "other"}


def test_a_probe_from_another_model_is_used_only_when_meant():
    probe, other = sb.fit_probe(trials(), "y", position="a"), trials(seed=1, model="other")
    for call in (probe.predict, probe.score):
        with pytest.raises(sb.StreambankError, match="allow_other_model"):
            call(other)
        assert (
            call(other, allow_other_model=True).attrs["other_model"] and not call(trials(seed=1)).attrs["other_model"]
        )


def test_a_stored_probe_is_refused_or_right_whatever_is_changed(tmp_path):
    data = with_massive(trials(), [7])
    changes = [
        ("data", data * 2),
        ("data", data.assign_coords(level=data.level + 1)),  # only the classes' names
        ("data", data.assign_coords(trial=data.trial + 1)),
        ("data", data.assign_coords(prompt_id=data.pair)),
        ("target", "high"),
        ("target", ["level"]),
        *{"covariates": "other", "against": "a", "groups": "pair", "folds": "part", "penalties": 3}.items(),
        *{"kind": None, "shuffles": 1, "seed": 1, "keep_massive": True}.items(),
    ]
    changes.append(("site", "mlp"))
    assert set(inspect.signature(sb.probe).parameters) - set(dict(changes)) == {"out", "gpu", "workers", "address"}
    call = {
        "data": data.assign(mlp=data.resid[::-1].variable),
        "target": "level",
        "kind": "classes",
        "penalties": 1,
        "out": tmp_path / "out",
    }
    first = sb.probe(**call)
    for name, value in changes:
        with pytest.raises(sb.StreambankError, match="made with different"):
            sb.probe(**call | {name: value})
    xr.testing.assert_identical(sb.probe(**call), first)
    xr.testing.assert_allclose(first, sb.probe(**call | {"out": None}))


def test_a_store_that_records_no_work_gets_todays_names_or_is_refused(tmp_path, monkeypatch):
    data = trials().assign_coords(word=("trial", ["a", "b"] * 30))
    with monkeypatch.context() as patch:
        patch.setattr("streambank.workers.jobs.results.WORK", "cell")
        patch.setattr("streambank.workers.jobs.results.fingerprint", lambda _: ("layer", "position"))
        sb.probe(data, "word", keep_massive=True, out=tmp_path / "plain")
        sb.probe(with_massive(data, [7]), "word", keep_massive=True, out=tmp_path / "massive")
    renamed = data.assign_coords(word=("trial", ["x", "y"] * 30))
    assert sb.probe(renamed, "word", out=tmp_path / "plain").classes == {"word": ["x", "y"]}
    with pytest.raises(sb.StreambankError, match="massive"):
        sb.probe(with_massive(data, [7]), "word", out=tmp_path / "massive")


@pytest.mark.parametrize("seed", range(4))
def test_probe_intervals_are_in_range_and_have_width(seed):
    data = coverage.probe_data(np.random.default_rng(seed), 10, signal=30 * (seed % 2), width=1)
    result = sb.probe(data, ["y", "label"], covariates="covariate", penalties=1)
    for name in ("score", "baseline_score", "joint_score", "unique", "baseline_unique", "shared"):
        low, high = result[f"{name}_low"], result[f"{name}_high"]
        assert ((low <= result[name]) & (result[name] <= high) & (high - low > 1e-4)).all(), name
    assert (result.score_high <= 1).all() and result.score_low.sel(target="label") >= 0


def test_probe_intervals_cover():
    """Twenty draws can show only a gross fault; benchmarks/coverage.py has the precise figures."""
    assert min(coverage.probe_coverage({"trials": 40, "signal": 2, "width": 3}, 20).values()) >= 0.85


def test_gaps_among_classes_are_missing_and_flags_are_not_trial_numbers():
    data = trials().assign_coords(said=("trial", ["yes", "no", "NA", "no", "yes", "null"] * 10))
    result = sb.probe(data, "said", penalties=1)
    assert result.classes["said"] == ["no", "yes"] and result.n == 40
    with pytest.raises(sb.StreambankError, match="== 1"):
        sb.mean_activations(data.sel(trial=data.part % 2))
    assert sb.mean_activations(data.isel(trial=np.random.default_rng(0).integers(60, size=60))).n == 60


def test_many_classes_stay_within_their_memory_budget(monkeypatch):
    monkeypatch.setattr("streambank.analysis.probing.solvers.CLASS_VALUES", 1)
    data = trials(400, 4).isel(position=[0]).assign_coords(word=("trial", np.arange(400) % 40))
    options = {"kind": "classes", "folds": 2, "penalties": [1, 100]}
    expected = sb.probe(data, "word", **options)
    tracemalloc.start()
    sb.probe(data, "word", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ProbeGrid(as_dataset(data), ["word"], **options).memory() < 10e6
    monkeypatch.undo()
    np.testing.assert_allclose(sb.probe(data, "word", **options).score, expected.score, atol=1e-3)


def test_ctrl_c_stops_a_job_and_its_thread(request):
    steps, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)  # a background process ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def endless():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        for _ in range(2000):
            steps.append(time.sleep(0.01))

    with pytest.raises(KeyboardInterrupt):
        Placement().run([Job(endless)], "test", "jobs")
    count = len(steps)
    time.sleep(0.1)
    assert len(steps) == count < 1000


def test_calls_from_two_threads_keep_their_own_blas_limits(monkeypatch):
    def limits():
        time.sleep(0.05)
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    def run(count):
        seen = []
        Placement().run([Job(limits)] * count, "test", "jobs", lambda _, found: seen.extend(found))
        return set(seen)

    monkeypatch.setattr(local_tasks, "cores", lambda: 2)
    before = limits()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, [1, 2])) == [{2}, {1}]
    assert limits() == before


def test_negative_layers_count_from_the_last_block():
    assert [layer_label(each, 4) for each in (0, 3, -1, np.int64(-4), "embed")] == [0, 3, 3, 0, "embed"]
    with pytest.raises(sb.StreambankError, match="no layer -5"):
        layer_label(-5, 4)
