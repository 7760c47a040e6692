"""Seeded faults during extraction, a probe grid and a sweep. Usage: python tests/support/faults.py --count 108

Each must end, by itself or on one rerun, with the undisturbed result and no process left behind.
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import services
import tiny

import streambank as sb
from streambank.store.files import files_at
from streambank.store.store import Store
from streambank.workers.executors.ray_executors import pool

JOBS = ["extract", "probe", "sweep"]
FAULTS = ["worker killed", "node removed", "driver killed", "Ctrl-C", "full disk", "S3 errors"]
VALUES = {"extract": "resid", "probe": "fold_score", "sweep": "logits"}


def run_job(name, folder, out, **place):
    if name == "extract":
        return sb.extract(
            f"{folder}/model", tiny.make_rows(600), template=tiny.TEMPLATE, positions=tiny.POSITIONS, out=out, **place
        )
    data = sb.open(f"{folder}/extract")
    if name == "probe":
        return sb.probe(data.isel(position=[2, 3, 4]), ["size", "label"], out=out, **place)
    return sb.sweep(
        data.isel(trial=slice(120)), sb.Steer(np.arange(32) / 16, [-1, 1]), readout=tiny.CHOICES, out=out, **place
    )


def drive(environment, *args, **place):
    os.environ.update(environment)
    logging.getLogger("streambank").setLevel(logging.ERROR)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        run_job(*args, **place)


def values_of(name, data):
    return [data[VALUES[name]].values, *([sb.tokens(data, layers=[-1]).values] if name == "extract" else [])]


def prepare(folder):
    """The model and the undisturbed results, in process. Call this before joining a cluster."""
    tiny.save_model(f"{folder}/model", "llama")
    return {name: values_of(name, run_job(name, folder, f"{folder}/{name}")) for name in JOBS}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        if condition():
            return
        assert time.monotonic() < deadline, "timed out"
        time.sleep(max(0.005, time.monotonic() - began))  # listing processes or a bucket must not take a whole core


@contextlib.contextmanager
def small_disk(path):
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def can_mount():
    refused = contextlib.suppress(subprocess.CalledProcessError, FileNotFoundError)
    with tempfile.TemporaryDirectory() as folder, refused, small_disk(Path(folder, "disk")):
        return True
    return False


class Harness:
    def __init__(self, folder, expected, cluster, s3):
        self.folder, self.expected, self.cluster, self.s3 = Path(folder), expected, cluster, s3
        self.drivers = multiprocessing.get_context("forkserver")
        self.drivers.set_forkserver_preload(
            [
                "streambank.interventions.sweeps",
                "streambank.activations.probing",
                "streambank.workers.engine.runner",
                "transformers.models.llama.modeling_llama",
                "tiny",
            ]
        )

    def workers(self, *titles):
        """The Ray workers that this process's cluster started."""
        found = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] if " ".join(process.cmdline()).startswith(titles) else []
        return found

    def run(self, seed, name, fault):
        """Says how the job ended, and whether the fault fell while it ran."""
        draw = random.Random(seed)
        with contextlib.ExitStack() as stack:
            root = stack.enter_context(small_disk(self.folder / f"disk{seed}")) if fault == "full disk" else self.folder
            out = (
                f"s3://bucket/{seed}"
                if fault == "S3 errors" or (fault != "full disk" and draw.random() < 0.25)
                else f"{root}/{seed}"
            )
            self.on_ray = fault not in ("driver killed", "Ctrl-C") or draw.random() < 0.34
            ended = self._disturb(draw, name, fault, out, root)
            self.s3.failures = 0
            (root / "filler").unlink(missing_ok=True)
            finished = Store(out).finished
            found = sb.open(out) if finished else run_job(name, self.folder, out, workers=2)
            for values, expected in zip(values_of(name, found), self.expected[name]):
                np.testing.assert_allclose(values, expected, atol=1e-4)
            assert not sb.verify(out)
            wait_until(lambda: len(self.workers("ray::_Worker")) <= len(pool.actors) and not self.workers("ray::_task"))
        return "by itself" if finished else "on a rerun", ended

    def _disturb(self, draw, name, fault, out, root):
        records, files = draw.randrange(4), files_at(out)

        def reached():
            names = files.names("_records")
            return "plan-0.json" in names and sum(each.startswith("job") for each in names) >= records

        def running():
            return not any(each.startswith("done") for each in files.names("_records"))

        if fault in ("driver killed", "Ctrl-C"):
            place = {"workers": 2, "address": self.cluster.address} if self.on_ray else {}
            driver = self.drivers.Process(target=drive, args=(dict(os.environ), name, self.folder, out), kwargs=place)
            driver.start()
            wait_until(reached)
            time.sleep(draw.random() / 20)
            in_time = running()
            os.kill(driver.pid, signal.SIGKILL if fault == "driver killed" else signal.SIGINT)
            driver.join(60)
            assert not driver.is_alive()
            return in_time
        with ThreadPoolExecutor(1) as thread:
            job = thread.submit(run_job, name, self.folder, out, workers=2)
            wait_until(lambda: job.done() or reached())
            time.sleep(draw.random() / 20)
            in_time = running()
            busy = []
            if fault in ("worker killed", "node removed"):
                wait_until(lambda: job.done() or busy.extend(self.workers("ray::_Worker.run", "ray::_task")) or busy)
                in_time = in_time and bool(busy)
            if fault == "S3 errors":
                self.s3.status, self.s3.after = (
                    draw.choice(["500 Internal Server Error", "503 Slow Down"]),
                    draw.random() < 0.5,
                )
                self.s3.failures = draw.choice([1, 3, 8, 16])
            elif fault == "full disk":
                with contextlib.suppress(OSError):
                    (root / "filler").write_bytes(bytes(64 << 20))
            elif busy:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._lose(draw.choice(busy), fault)
            error = job.exception(300)
        assert error is None or (fault in ("full disk", "S3 errors") and isinstance(error, OSError)), repr(error)
        return in_time

    def _lose(self, worker, fault):
        if fault == "worker killed":
            return worker.kill()
        parents = {process.pid for process in worker.parents()}
        node = next(
            node for node in self.cluster.worker_nodes if node.all_processes["raylet"][0].process.pid in parents
        )
        for process in psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.cluster.remove_node(node, allow_graceful=False)
        self.cluster.add_node(wait=False, **services.NODE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=108)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments, before = parser.parse_args(), set(psutil.Process().children(recursive=True))
    logging.getLogger("streambank").setLevel(logging.ERROR)
    faults, tally = [fault for fault in FAULTS if fault != "full disk" or can_mount()], Counter()
    with tempfile.TemporaryDirectory() as folder:
        expected = prepare(folder)
        with services.s3() as s3, services.cluster() as cluster:
            harness = Harness(folder, expected, cluster, s3)
            for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
                name, fault, start = JOBS[seed % 3], faults[seed // 3 % len(faults)], time.monotonic()
                ended, in_time = harness.run(seed, name, fault)
                tally[fault, ended if in_time else "came too late"] += 1
                print(
                    seed,
                    name,
                    fault,
                    ended,
                    "(came too late)" * (not in_time),
                    f"{time.monotonic() - start:.1f} s",
                    flush=True,
                )
            started = [
                p
                for p in set(psutil.Process().children(recursive=True)) - before
                if "ray" in p.name() or "gcs" in p.name()
            ]
    assert not psutil.wait_procs(started, 30)[1], "processes were left behind"
    print(*(f"{fault}, {ended}: {count}" for (fault, ended), count in sorted(tally.items())), sep="\n")
    print("" if len(faults) == len(FAULTS) else "Full disks were left out: mounting a small one needs root.")


if __name__ == "__main__":
    main()
