"""A processor with AVX2 alone: no native bfloat16, and no gain from oneDNN's wider kernels.

Each job with no dtype is timed against the faster of float32 and bfloat16; and steering in float32, against peers.

Torch reads its limits on instructions when it loads, so the jobs run in a process of their own.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict

import streambank as sb

from . import extraction, sweeps
from .common import MODELS, Peers, Row, questions, timed

AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
MODEL = MODELS["SmolLM2"]  # its own dtype is bfloat16
DTYPES = {"float32": "float32", "bfloat16": "bfloat16", "default": None}


def seconds_by_job(model, dtype, rows):
    """The sweeps take a sixteenth of the rows. Making their store loads and checks the model."""
    bench = sweeps.Bench("", model, dtype, None, rows[: len(rows) // 16])
    steer, one = sb.Steer(bench.vectors, sweeps.STRENGTHS), sb.Steer(bench.vectors, 5)

    def extract():
        with tempfile.TemporaryDirectory() as out:
            sb.extract(model, rows, template=extraction.TEMPLATE, positions=extraction.POSITIONS, dtype=dtype, out=out)

    def generate():
        sb.generate(model, rows, template=sweeps.FIRST, max_new_tokens=12, dtype=dtype)

    return {
        "Extraction": timed(extract, 2)[0],
        "Steering grid": bench.sweep(steer, layers=bench.layers[1::3], positions=sweeps.POSITIONS)[0],
        "Last-token sweep": bench.sweep(steer, 2, positions=["CC"])[0],
        "One-cell sweep": bench.sweep(one, 2, layers=bench.layers[:1], positions=["PANL"])[0],
        "Answer generation": timed(generate, 2)[0],
    }


def run(data, peers, model=MODEL, count=128):
    command = [sys.executable, "-m", __name__, json.dumps([data, peers.python, model, count])]
    done = subprocess.run(command, env=os.environ | AVX2_ONLY, stdout=subprocess.PIPE, check=True)
    seconds, steering = json.loads(done.stdout)
    yield from (Row(**row) for row in steering)
    for job, ours in seconds.pop("default").items():
        (best, faster), (worst, slower) = sorted((own[job], dtype) for dtype, own in seconds.items())
        yield Row(
            "No dtype given, without native bfloat16",
            job,
            f"{ours:.3g} s",
            f"{faster} {best:.3g} s",
            best / ours,
            at_least=0.75,
            note=f"{slower} {worst:.3g} s",
        )


def main(data, python, model, count):
    logging.getLogger("streambank").addFilter(lambda record: "plain full passes" in record.getMessage())
    rows, peers = questions(data, count), Peers(python)
    seconds = {name: seconds_by_job(model, dtype, rows) for name, dtype in DTYPES.items()}
    bench = sweeps.Bench("SmolLM2, float32, AVX2 only", model, "float32", peers, rows[: count // 32], batches=(4,))
    print(json.dumps([seconds, list(map(asdict, bench.steering()))]))
    peers.close()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
