"""The store by itself, at Gemma 3 27B's width; the memory that reading takes; and how fast the package starts."""

import os
import subprocess
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import xarray as xr

import streambank as sb
from streambank.store import geometry, shards
from streambank.store.activations import PositionWriter, TokenWriter
from streambank.store.files import LocalFiles
from streambank.store.plan import Plan
from streambank.store.store import ShardWriter, Store
from streambank.workers.executors.local_tasks import cores
from streambank.workers.jobs.sweep import SweepJob

from .common import CLI, MODELS, Row, on_cores, questions, timed

GEMMA = geometry.Shape(layers=62, positions=16, hidden=5376, token_layers=62)


def bfloat16_values(*shape):
    return (np.random.default_rng(0).standard_normal(shape, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def widen(values):
    return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)


def planned(shape, trials):
    lengths = np.full(trials, 280)
    return geometry.add_trials(geometry.empty_arrays(shape, lengths, lengths), shape, lengths, lengths)


def write_path():
    arrays, batch = planned(GEMMA, 8000)[0], bfloat16_values(63, 528, 5376)
    count = 6 * batch.size

    def write(folder, threads):
        with ThreadPoolExecutor(threads) as pool:
            writer = TokenWriter(ShardWriter(LocalFiles(folder), "", arrays), 0, pool)
            for _ in range(6):
                writer.add(lambda layer, start, stop: widen(batch[layer, start:stop]), batch.shape[1])
            return sum(receipt.size for receipt in writer.close().values())

    memory = "/dev/shm" if os.path.isdir("/dev/shm") else None
    for threads in sorted({1, cores()}):
        before, seconds = os.times(), np.inf
        for _ in range(3):
            with on_cores(threads), tempfile.TemporaryDirectory(dir=memory) as folder:
                took, size = timed(lambda folder=folder, threads=threads: write(folder, threads + 1))
            seconds = min(seconds, took)
        user, system = np.subtract(os.times()[:2], before[:2])
        rate = count / seconds / 1e6
        yield Row(
            "Write path",
            f"to memory, {threads} of {cores()} cores",
            f"{rate:.0f} M values/s",
            "",
            rate / threads,
            " M/s a core",
            at_least=300,
            note=f"{system / (user + system):.0%} of the CPU time is the kernel's",
        )
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = timed(lambda: write(folder, cores() + 1))
        block = batch.tobytes()
        plain, _ = timed(lambda: [LocalFiles(folder).write(f"plain{i}", [block]) for i in range(size // len(block))])
    disk = size // len(block) * len(block) / plain
    yield Row(
        "Write path",
        "to disk, synced",
        f"{size / seconds / 1e6:.0f} MB/s",
        f"plain synced writes {disk / 1e6:.0f} MB/s",
        size / seconds / disk,
        at_least=0.9,
        note=f"{count / seconds / 1e6:.0f} M values/s",
    )


def read_path():
    shape, trials = replace(GEMMA, layers=4, positions=4, token_layers=None), 3000
    arrays, jobs = planned(shape, trials)
    block = widen(bfloat16_values(arrays["resid"].shards[0], 4, 4, 5376))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cores()) as pool:
        store = Store.create(
            folder,
            Plan("activations", {}, {"revision": ""}, arrays, jobs),
            xr.Dataset(coords={"trial": np.arange(trials)}),
        )
        for number, job in enumerate(jobs):
            writer = PositionWriter(store.writer, job["trials"][0], pool)
            writer.add(block[: job["trials"][1] - job["trials"][0]])
            store.writer.commit(number, writer.close())
        store.finish()
        cell, spec = sb.open(folder).resid[:, 2, 1], arrays["resid"]
        seconds, values = timed(lambda: cell.compute(scheduler="synchronous").values, 5)
        before = psutil.Process().io_counters().read_chars
        cell.compute(scheduler="synchronous")
        touched = psutil.Process().io_counters().read_chars - before
    chunk = shards.encode_chunk(spec, block[:, 2:3, 1:2])
    if not np.array_equal(values[: len(block)], block[:, 2, 1]):
        raise AssertionError("the values read differ from those written")
    codec, _ = timed(lambda: [shards.decode_chunk(spec, chunk) for _ in jobs], 5)
    job, case = "Reading one layer and position", "3,000 by 5,376, one core"
    yield Row(
        job,
        case,
        f"{values.size / seconds / 1e6:.0f} M values/s",
        f"the codec {values.size / codec / 1e6:.0f} M values/s",
        codec / seconds,
        at_least=0.5,
    )
    needed = len(chunk) * trials / len(block)
    yield Row(
        job,
        "bytes touched",
        f"{touched / 1e6:.1f} MB",
        f"the cell's own {needed / 1e6:.1f} MB",
        touched / needed,
        at_most=1.5,
    )


def peak_bytes(call):
    """The most that Python and NumPy held at once for a call, and its result."""
    tracemalloc.start()
    try:
        result = call()
        return tracemalloc.get_traced_memory()[1], result
    finally:
        tracemalloc.stop()


def drawn_tokens(job, _runner):
    """In place of a generating sweep's passes: in each cell, tokens drawn from the first 250."""
    draw, trials = np.random.default_rng(job.trials[0].key), len(job.trials)
    shapes = {"": (trials, *job.swept.shape), "null_": (trials, len(job.swept.positions)), "clean_": (trials,)}
    found = {}
    for prefix, shape in shapes.items():
        found[f"{prefix}generated"] = draw.integers(250, size=(*shape, job.decoding.max_new_tokens), dtype=np.int32)
        found[f"{prefix}top_token"] = found[f"{prefix}generated"][..., 0]
    return found


def generating_sweep_peak(trials, layers, strengths, steps):
    """The peak of a whole stored sweep, less the model's passes."""
    edit = sb.Steer(1, np.arange(strengths))
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(SweepJob, "__call__", drawn_tokens):
        return peak_bytes(lambda: sb.sweep(trials, edit, layers=range(layers), generate=steps, out=folder))[0]


def summary_memory(data):
    trials = sb.tokenize(MODELS["SmolLM2"], questions(data, 1000), template="{question}")
    generating_sweep_peak(trials, 1, 1, 16)  # loads the model
    small, large = (generating_sweep_peak(trials, 30, strengths, 16) for strengths in (4, 40))
    yield Row(
        "Peak memory",
        "a stored sweep of 1,200,000 completions",
        f"{large / 1e6:.0f} MB",
        f"a tenth of the grid {small / 1e6:.0f} MB",
        large / small,
        at_most=1.5,
        note="16 drawn tokens each, in place of the model's",
    )


def long_prompt_memory(data):
    rows = [*questions(data, 20_000), {"question": "a" + " a" * 7999, "answer": ""}]
    with tempfile.TemporaryDirectory() as folder:
        options = {"template": "{question}", "layers": ["embed"], "positions": ["tokens[0]"], "all_tokens": False}
        stored = sb.extract(MODELS["SmolLM2"], rows, out=Path(folder), **options)
        peak, _ = peak_bytes(stored.compute)
    own = stored.resid.nbytes + 4 * int(stored.n_tokens.sum())
    yield Row(
        "Peak memory",
        "`.compute()`, one 8,000-token prompt among 20,000",
        f"{peak / 1e6:.0f} MB",
        f"its activations and tokens {own / 1e6:.0f} MB",
        peak / own,
        at_most=2.5,
        note="dask holds any array twice while it joins the chunks",
    )


def start_up(data):
    def python(code):
        return timed(lambda: subprocess.run([sys.executable, "-c", code], check=True), 7)[0]

    with tempfile.TemporaryDirectory() as folder:
        options = {"template": "{question}", "layers": ["embed"], "positions": ["tokens[0]"], "all_tokens": False}
        sb.extract(MODELS["SmolLM2"], questions(data, 100_000), out=Path(folder), **options)
        opening, warm = python(f"import streambank as sb; sb.open({folder!r})"), timed(lambda: sb.open(folder), 3)[0]
    base, with_dask = python("import xarray"), python("import xarray, dask.array")
    against, note = (
        f"`import xarray` {base:.2f} s",
        f"{warm:.2f} s once imported; importing xarray and dask takes {with_dask:.2f} s",
    )
    yield Row(
        "Start-up, in a new process",
        "`sb.open`, 100,000 trials",
        f"{opening:.2f} s",
        against,
        opening / base,
        at_most=2,
        note=note,
    )
    helping = timed(lambda: subprocess.run([*CLI, "--help"], check=True, capture_output=True), 7)[0]
    yield Row(
        "Start-up, in a new process", "`streambank --help`", f"{helping:.2f} s", against, helping / base, at_most=0.5
    )


def run(data, _):
    yield from write_path()
    yield from read_path()
    yield from summary_memory(data)
    yield from long_prompt_memory(data)
    yield from start_up(data)
