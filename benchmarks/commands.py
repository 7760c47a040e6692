"""What a cold command line adds to a job, against the floor: a bare script that only imports and loads.

A command's overhead is its time less that of the same job in a warm Python program.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import pandas as pd

import streambank as sb
from streambank.workers.executors.ray_session import loopback_environment

from . import extraction, sweeps
from .common import MODELS, Row, cold_start, questions, require_close, timed

MODEL = MODELS["SmolLM2"]
WAYS = {"in process": [], "on two Ray workers": ["--workers", "2"]}
TARGET_SECONDS = 2  # over the floor
PROBE_TRIALS = 200
LOAD_MODEL = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained({MODEL!r})
AutoModelForCausalLM.from_pretrained({MODEL!r})
"""
IMPORT_ARRAYS = "import dask.array, scipy.linalg, xarray"
START_RAY = """
import logging, ray
ray.init("local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
"""


@cache
def bare_seconds(script):
    """The better of two runs of a script in a new process. Ray stays on loopback, as our private one does."""
    with tempfile.TemporaryDirectory() as home:
        for_ray = loopback_environment(home) | {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
        environment = os.environ | (for_ray if script == START_RAY else {})
        call = partial(subprocess.run, [sys.executable, "-c", script], env=environment, capture_output=True, check=True)
        return timed(call, 2)[0]


def row(case, way, cold, warm, script, target):
    floor = bare_seconds(script) + (bare_seconds(START_RAY) if WAYS[way] else 0)
    return Row(
        "The command line, from a cold start: seconds over the warm job and the floor",
        f"{case}, {way}",
        f"{cold:.1f} s",
        f"warm job {warm:.1f} s, floor {floor:.1f} s",
        round(cold - warm - floor, 1),
        " s",
        at_most=target,
    )


def labelled(data, count):
    return [row | {"even": i % 2, "size": len(row["question"])} for i, row in enumerate(questions(data, count))]


def probes(data, folder):
    prompt = {"template": extraction.TEMPLATE, "positions": extraction.POSITIONS}
    store = sb.extract(MODEL, labelled(data, PROBE_TRIALS), **prompt, all_tokens=False, out=folder / "store")
    warm, expected = timed(lambda: sb.probe(store, ["size", "even"]), 2)
    for way, flags in WAYS.items():
        cold, _ = cold_start(
            "probe", folder / "store", "--target", "size", "--target", "even", "-o", folder / way, *flags
        )
        require_close(sb.open(folder / way).score, expected.score, "float32", f"probes {way}")
        yield row(f"90 probe cells, {PROBE_TRIALS} trials", way, cold, warm, IMPORT_ARRAYS, None)


def steer(store):
    vectors = sb.steering_vectors(store.sel(trial=store.even == 1), store.sel(trial=store.even == 0), scale=0.03)
    return sb.Steer(vectors, sweeps.STRENGTHS)


def zero(_):
    return sb.Replace(0)


STEER = {"steer": {"high": "high", "low": "low", "scale": 0.03, "strength": sweeps.STRENGTHS}}
ZERO = {"replace": {"value": 0}}
STEERING_GRID = {"layers": [2, 7, 12, 17, 22, 27]}
HEADS = {"site": "heads", "positions": ["CC"]}
# Each has its trials, its edit in Python and in a study file, and the sweep's other arguments.
STUDIES = {
    "steering grid": (2, steer, STEER, STEERING_GRID),
    "larger steering grid": (8, steer, STEER, STEERING_GRID),
    "every head, exactly": (2, zero, ZERO, HEADS),
    "every head, screened": (2, zero, ZERO, HEADS | {"method": "screen", "top": 5}),
}


def study(name, data, folder):
    """A study file's extraction and sweep. The command also writes a table and a plot."""
    count, edit, section, grid = STUDIES[name]
    pd.DataFrame(labelled(data, count)).to_csv(folder / "rows.csv", index=False)
    keep = {"positions": sweeps.POSITIONS, "all_tokens": False}

    def in_python():
        out = Path(tempfile.mkdtemp(dir=folder))
        store = sb.extract(MODEL, folder / "rows.csv", template=sweeps.TEMPLATE, **keep, out=out / "store")
        return sb.sweep(store, edit(store), readout=sweeps.CHOICES, **grid, out=out / "sweep")

    warm, expected = timed(in_python, 2)  # the first run warms it
    for way, flags in WAYS.items():
        file = {"model": MODEL, "data": "rows.csv", "template": sweeps.TEMPLATE, "out": way, "extract": keep}
        file["selections"] = {"high": {"where": {"even": 1}}, "low": {"where": {"even": 0}}}
        file["sweeps"] = {"grid": {**section, **grid, "readout": sweeps.CHOICES}}
        (folder / "study.yaml").write_text(json.dumps(file))
        cold, _ = cold_start("run", folder / "study.yaml", *flags)
        logits = sb.open(folder / way / "sweep-grid.zarr").logits, expected.logits
        require_close(*(each - each.mean("choice") for each in logits), "bfloat16", f"{name} {way}")
        yield row(f"{name}, {count} trials", way, cold, warm, LOAD_MODEL, TARGET_SECONDS)


def run(data, _):
    for job in [probes, *(partial(study, name) for name in STUDIES)]:
        with tempfile.TemporaryDirectory() as folder:
            yield from job(data, Path(folder))
