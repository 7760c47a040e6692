"""Probes and sweeps from the command line, in process and on Ray, against the same job in a warm Python program."""

import json
import tempfile
from pathlib import Path

import pandas as pd

import streambank as sb

from . import extraction, sweeps
from .common import MODELS, Row, cold_start, questions, require_close, timed

MODEL = MODELS["SmolLM2"]
WAYS = {"in process": [], "on two Ray workers": ["--workers", "2"]}


def labelled(data, count):
    return [row | {"even": i % 2, "size": len(row["question"])} for i, row in enumerate(questions(data, count))]


def row(case, seconds, warm):
    note = f"{seconds - warm:.1f} s more"
    return Row(
        "The command line, from a cold start",
        case,
        f"{seconds:.3g} s",
        f"Python {warm:.3g} s",
        warm / seconds,
        note=note,
    )


def probes(data, count, folder):
    prompt = {"template": extraction.TEMPLATE, "positions": extraction.POSITIONS}
    store = sb.extract(MODEL, labelled(data, count), **prompt, all_tokens=False, out=folder / "store")
    warm, expected = timed(lambda: sb.probe(store, ["size", "even"]), 2)
    for way, flags in WAYS.items():
        seconds, _ = cold_start(
            "probe", folder / "store", "--target", "size", "--target", "even", "-o", folder / way, *flags
        )
        require_close(sb.open(folder / way).score, expected.score, "float32", f"probes {way}")
        yield row(f"90 probe cells, {count:,} trials, {way}", seconds, warm)


def steering(data, count, folder):
    """A study file's extraction, vectors and steering grid. The command also writes a table and a plot."""
    pd.DataFrame(labelled(data, count)).to_csv(folder / "rows.csv", index=False)
    grid, keep = (
        {"layers": [2, 7, 12, 17, 22, 27], "readout": sweeps.CHOICES},
        {"positions": sweeps.POSITIONS, "all_tokens": False},
    )

    def in_python():
        store = sb.extract(MODEL, folder / "rows.csv", template=sweeps.TEMPLATE, **keep, out=folder / "store")
        vectors = sb.steering_vectors(store.sel(trial=store.even == 1), store.sel(trial=store.even == 0), scale=0.03)
        return sb.sweep(store, sb.Steer(vectors, sweeps.STRENGTHS), **grid)

    warm, expected = timed(in_python)
    for way, flags in WAYS.items():
        steer = {"high": "high", "low": "low", "scale": 0.03, "strength": sweeps.STRENGTHS}
        study = {"model": MODEL, "data": "rows.csv", "template": sweeps.TEMPLATE, "out": way, "extract": keep}
        study["selections"] = {"high": {"where": {"even": 1}}, "low": {"where": {"even": 0}}}
        (folder / "study.yaml").write_text(json.dumps(study | {"sweeps": {"grid": {"steer": steer, **grid}}}))
        seconds, _ = cold_start("run", folder / "study.yaml", *flags)
        logits = sb.open(folder / way / "sweep-grid.zarr").logits, expected.logits
        require_close(*(each - each.mean("choice") for each in logits), "bfloat16", f"a sweep {way}")
        yield row(f"steering grid, {count} trials, {way}", seconds, warm)


def run(data, _):
    for job, count in [(probes, 200), (probes, 3000), (steering, 2), (steering, 24)]:
        with tempfile.TemporaryDirectory() as folder:
            yield from job(data, count, Path(folder))
