"""How well Ray workers are kept busy."""

import contextlib
import subprocess
import sys
import tempfile
import time

import torch

import streambank as sb
from streambank.workers.executors.placement import Placement
from streambank.workers.executors.scheduler import Job

from .common import MODELS, Row, on_cores, questions, timed
from .extraction import POSITIONS, TEMPLATE


def stand_in():
    class NoModel:  # defined here, so that it is sent to the workers whole
        loaded = None

        def evaluating(self):
            return contextlib.nullcontext()

    return NoModel()


def stand_ins(workers):
    def run(count):
        Placement(workers).run([Job(lambda _: time.sleep(1))] * count, "stand-ins", "jobs", model=stand_in())

    for _ in range(4):
        run(4 * workers)  # until all have started
    seconds, _ = timed(lambda: run(20 * workers))
    yield Row(
        "Scheduling",
        f"{workers} workers, {20 * workers} one-second jobs",
        f"{seconds:.1f} s",
        "20 s",
        2000 / seconds,
        "% busy",
        at_least=95,
    )


def machine_limit():
    """How much more two independent one-thread programs get done than one."""
    code = "import time, torch; torch.set_num_threads(1); a = torch.randn(1024, 1024); t = time.time()\n"
    code += "for _ in range(150): a @ a\nprint(time.time() - t)"

    def seconds(count):
        processes = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(count)]
        return max(float(process.communicate()[0]) for process in processes)

    return 2 * seconds(1) / seconds(2)


def run(data, _):
    rows, options = questions(data, 400), {"template": TEMPLATE, "positions": POSITIONS, "dtype": "float32"}

    def extract(workers, count):
        with tempfile.TemporaryDirectory() as out:
            return timed(lambda: sb.extract(MODELS["SmolLM2"], rows[:count], out=out, workers=workers, **options))[0]

    def sweep(workers):
        edit = {
            "layers": range(0, 30, 4),
            "positions": ["answer"],
            "readout": [" yes", " no"],
            "model": MODELS["SmolLM2"],
        }
        return timed(
            lambda: sb.sweep(rows, sb.Replace(0), template=TEMPLATE, dtype="float32", workers=workers, **edit)
        )[0]

    sb.release()
    extract(2, 400)
    two = {"extraction": min(extract(2, 400), extract(2, 400)), "a sweep": sweep(2)}
    sb.release()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with on_cores(1):
        extract(1, 4)
        one = {"extraction": extract(1, 400), "a sweep": sweep(1)}
    torch.set_num_threads(threads)
    note = f"two independent programs of matrix products reach {machine_limit():.2f}×"
    for job, seconds in two.items():
        yield Row(
            "Scheduling",
            f"{job}, two one-core Ray workers",
            f"{seconds:.3g} s",
            f"one core, in process, {one[job]:.3g} s",
            one[job] / seconds,
            at_least=1.8,
            note=note,
        )
    yield from stand_ins(32)
    sb.release()
