"""On a real two-node Ray with fake GPUs, and on S3."""

import json
import logging
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faults
import numpy as np
import pytest
import services
import tiny
import xarray as xr
import yaml
from forks import in_child

import streambank as sb
from benchmarks.scaling import stand_in
from streambank.store.store import Store
from streambank.studies import submit as service
from streambank.workers.executors import ray_executors, ray_session
from streambank.workers.executors.placement import Placement
from streambank.workers.executors.scheduler import Job
from streambank.workers.model.spec import resolve


@pytest.fixture(scope="module")
def harness(tmp_path_factory, store):
    folder = tmp_path_factory.mktemp("cluster")
    expected, data = faults.prepare(folder), sb.open(store)
    changed = changed_datasets(data)
    in_process = [sb.probe(each, "size").score for each in changed], sb.steering_vectors(*changed[:2])
    edited = edited_jobs(folder, folder / "edited")
    with services.s3() as s3, services.cluster(dashboard=True) as cluster:
        found = faults.Harness(folder, expected, cluster, s3)
        found.in_process, found.edited = in_process, edited
        yield found


def changed_datasets(data):
    data = data.sel(layer=[1, 3], position=["PANL"])
    centred = data.assign(
        resid=data.resid - data.resid.groupby("label").mean().sel(label=data.label).drop_vars("label")
    )
    joined = xr.concat([data.isel(trial=slice(120, None)), (data * 3).isel(trial=slice(60))], "trial")
    return [centred, data.isel(trial=np.random.default_rng(0).permutation(200)[:150]), joined]


def edited_jobs(folder, out, **place):
    """Fixed edits, a closure and sampling in each kind of job, with enough trials for several jobs."""
    model, rows, gain = f"{folder}/model", tiny.make_rows(40), np.float32(1.5)
    centre = sb.Apply(lambda values: gain * (values - values.mean(0)))
    held = [sb.Noise(0.2, seed=1).at([0], during_generation=True), centre.at([1], "question")]
    options, sampling = {"template": tiny.TEMPLATE, "edits": held, **place}, {"temperature": 1.2, "samples": 2}
    data = sb.extract(model, rows, out=out, **options)
    traces = sb.generate(model, rows, max_new_tokens=2, top_p=0.9, seed=3, **sampling, **options)
    read = {"readout": tiny.CHOICES, "measure": {"kl": sb.KL()}, "generate": 2, **sampling}
    swept = sb.sweep(rows, centre, model=model, layers=[1, 2], positions=["answer"], **read, **options)
    return [each.values for each in (data.resid, traces.generated, swept.generated, swept.logits, swept.kl)]


def test_edits_and_draws_are_the_same_on_ray(harness, tmp_path):
    for found, expected in zip(edited_jobs(harness.folder, tmp_path, workers=2), harness.edited, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("name", "where"), [("extract", "s3"), ("probe", "disk"), ("sweep", "s3")])
def test_two_nodes_give_the_one_process_result(harness, name, where, tmp_path):
    out = str(tmp_path) if where == "disk" else f"s3://bucket/{name}"
    found = faults.run_job(name, harness.folder, out, workers=2)
    for values, expected in zip(faults.values_of(name, found), harness.expected[name]):
        np.testing.assert_allclose(values, expected, atol=1e-4)
    xr.testing.assert_equal(xr.open_zarr(out)[faults.VALUES[name]].variable, found[faults.VALUES[name]].variable)
    assert Store(out).plan.jobs == Store(harness.folder / name).plan.jobs


def test_damage_on_s3(harness):
    files = Store("s3://bucket/extract").files
    files.write("resid/c/1/0/0/0", [b"short"], replace=True)
    files.delete("tokens/embed/c/0/0")
    for group in (False, True):
        with pytest.raises(sb.DamagedStoreError):
            sb.open(files.url, tokens=group).load()
    assert len(sb.verify(files.url, repair=True, workers=1)) == 2 and not sb.verify(files.url)


def test_changed_datasets_give_the_same_on_ray(harness, ds):
    changed = changed_datasets(ds)
    for data, expected in zip(changed, harness.in_process[0]):
        xr.testing.assert_allclose(sb.probe(data, "size").score, expected)
    xr.testing.assert_allclose(sb.steering_vectors(*changed[:2]), harness.in_process[1])
    with sb.dask_on_ray():
        mean = ds.resid.isel(layer=0).mean("trial").values
    np.testing.assert_allclose(mean, ds.resid.values[:, 0].mean(0), atol=1e-5)


def test_models_stay_loaded_and_tasks_run_beside_them(harness, ds):
    spec, seen = resolve(harness.folder / "model"), []
    for _ in range(2):
        Placement(2).run(
            [Job(lambda runner: (os.getpid(), id(runner), time.sleep(0.3)))] * 6,
            "",
            "",
            lambda _, r: seen.append(r),
            model=spec,
        )
        assert sb.mean_activations(ds).notnull().all()
    assert len(set(seen)) == 2


def test_two_drivers_on_one_output(harness, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda _: faults.run_job("extract", harness.folder, tmp_path, workers=2), range(2)))
    assert not sb.verify(tmp_path)
    np.testing.assert_allclose(found[0].resid, harness.expected["extract"][0], atol=1e-4)


def test_errors_are_real_and_hopeless_requests_do_not_hang(harness, extract, tmp_path):
    def full(_=None):
        raise OSError(5, "the real cause")

    for options in ({}, {"model": resolve(harness.folder / "model")}):
        with pytest.raises(OSError, match="the real cause"):
            Placement(2).run([Job(full)], "", "", **options)
    with pytest.raises(sb.StreambankError, match="No node .* 8 GPU"):
        extract(tmp_path, gpus_per_worker=8)
    with pytest.raises(sb.StreambankError, match="No node .* memory"):
        Placement().run([Job(full, memory=1 << 50)], "", "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_path_that_workers_do_not_share_is_refused_before_any_work(harness, extract, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Path, "resolve", lambda path: path)  # so that each process reads this path in its own way
    with pytest.raises(sb.StreambankError, match="don't share"):
        extract("/proc/self/cwd/acts")
    assert not (tmp_path / "acts" / "resid").exists()


@pytest.mark.parametrize(("seed", "fault"), list(enumerate(faults.FAULTS)))
def test_faults(harness, seed, fault):
    if fault == "full disk" and not faults.can_mount():
        pytest.skip("mounting a small disk needs root")
    # `run` checks the values and the store. Only a lost worker must cost no rerun: the other faults may come too late.
    ended, _ = harness.run(1000 + seed, faults.JOBS[seed % 3], fault)
    assert ended == "by itself" or fault not in ("worker killed", "node removed")


def test_the_pool_grows_shrinks_and_keeps_the_token_out_of_logs(harness, monkeypatch):
    import ray

    monkeypatch.setenv("HF_TOKEN", token := "hf_" + "secret" * 5)
    monkeypatch.setattr(ray_executors, "IDLE_SECONDS", 1.0)
    sb.release()

    seen, added = [], []

    def done(_, result):
        seen.append(result)
        added.append(added[0] if added else harness.cluster.add_node(wait=False, **services.NODE | {"num_gpus": 1}))

    def job(_):
        time.sleep(0.5)
        return ray.get_runtime_context().get_node_id(), os.getpid(), os.environ["HF_TOKEN"]

    while len({node for node, _, _ in seen}) < 3:
        assert len(seen) < 400
        Placement().run([Job(job)] * 40, "", "", done, model=stand_in())
    assert {found for _, _, found in seen} == {token}
    harness.cluster.remove_node(added[0])
    faults.wait_until(lambda: not ray_executors.pool.actors and ray.available_resources().get("GPU") == 4)
    logs = Path(harness.cluster.head_node.get_logs_dir_path())
    assert not [file for file in logs.rglob("*") if file.is_file() and token.encode() in file.read_bytes()]


def test_a_workers_warning_reaches_the_driver_once(harness, caplog):
    def job(*_):
        logging.getLogger("streambank").warning("100%% of %s", "this")
        logging.getLogger("streambank").info("not this")

    for options in ({}, {"model": stand_in()}):
        caplog.clear()
        Placement(2).run([Job(job)] * 6, "", "", **options)
        assert [message for message in caplog.messages if "this" in message] == ["100% of this"]


def test_a_forked_child_reads_but_leaves_the_cluster_to_its_parent(harness, ds):
    Placement(2).run([Job(lambda _: None)], "", "", model=stand_in())
    actors = list(ray_executors.pool.actors)
    np.testing.assert_array_equal(in_child(lambda: sb.release() or ds.resid[0].values), ds.resid[0])
    error = in_child(lambda: sb.probe(ds, "size"))
    assert isinstance(error, sb.StreambankError) and "spawn" in str(error)
    assert [ray_session.as_future(actor.handle.ready.remote()).exception(60) for actor in actors] == [None] * len(
        actors
    )


def test_a_submitted_study_finishes_on_s3(harness, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, tiny.make_rows(40))))
    study = {
        "model": str(harness.folder / "model"),
        "data": "rows.jsonl",
        "template": tiny.TEMPLATE,
        "out": "s3://bucket/study",
    }
    (tmp_path / "study.yaml").write_text(
        yaml.safe_dump(study | {"probes": {"size": {"target": "size", "layers": [3]}}})
    )
    (tmp_path / "bad.yaml").write_text(yaml.safe_dump(study | {"template": "{nothing}"}))
    address = f"http://{harness.cluster.webui_url}"
    jobs = [service.submit(tmp_path / name, address) for name in ("study.yaml", "bad.yaml")]
    (tmp_path / "rows.jsonl").unlink()
    faults.wait_until(
        lambda: (
            time.sleep(0.5) or all(job["status"] in ("SUCCEEDED", "FAILED") for job in service.status(None, address))
        ),
        180,
    )
    good, bad = (service.status(job, address)[0] for job in jobs)
    assert good["status"] == "SUCCEEDED", good["log"]
    assert bad["status"] == "FAILED" and "no column 'nothing'" in bad["log"]
    assert sb.open("s3://bucket/study/probe-size.zarr").score.notnull().all()


def test_cluster_yaml(monkeypatch):
    ray_session.session()
    from ray.autoscaler._private.util import prepare_config, validate_config

    monkeypatch.chdir(Path(__file__).parents[3])
    config = prepare_config(yaml.safe_load(Path("cluster.yaml").read_text()))
    validate_config(config)
    kinds = config["available_node_types"]
    assert config["auth_mode"] == "token" and "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert all(
        {"SecurityGroupIds", "IamInstanceProfile", "ImageId"} <= set(kind["node_config"]) for kind in kinds.values()
    )
    assert kinds["gpu"]["min_workers"] == 0 and not config["provider"]["cache_stopped_nodes"]
    assert "0.0.0.0" not in json.dumps(config) and "ray-wheels" not in json.dumps(config)
