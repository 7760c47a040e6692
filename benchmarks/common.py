"""What the benchmarks share: inputs, timing, the peers' process, and the rows of the table."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from streambank.confidence.demo import demo_questions

MODELS = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct", "GPT-2": "openai-community/gpt2"}
CLI = [sys.executable, "-m", "streambank"]
# A child's peak memory starts at its parent's, so a small process stands between this one and the command.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


@dataclass
class Row:
    job: str
    case: str
    ours: str
    against: str
    value: float
    unit: str = "×"
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""

    def markdown(self):
        target = met = ""
        if self.at_least is not None:
            target, met = f"≥ {self.at_least:g}{self.unit}", self.value >= self.at_least
        if self.at_most is not None:
            target, met = f"≤ {self.at_most:g}{self.unit}", self.value <= self.at_most
        value = f"{self.value:.3g}" if self.value < 1000 else f"{self.value:,.0f}"
        result = f"**{value}{self.unit}, missed**" if met is not None and met == 0 else value + self.unit
        return f"| {' | '.join([self.case, self.ours, self.against, result, target, self.note])} |"


def questions(path, count):
    """`count` rows of a JSON Lines file of questions and answers, or of the demo's; numbered when they must repeat."""
    if path:
        rows = [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]
    else:
        rows = [{"question": row["question"], "answer": row["aliases"][0]} for row in demo_questions()]
    return [
        {"question": f"{i // len(rows)}. " * (i >= len(rows)) + row["question"], "answer": row["answer"]}
        for i, row in ((i, rows[i % len(rows)]) for i in range(count))
    ]


def timed(call, repeats=1):
    """The least time of some calls, and the last result."""
    best = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        result = call()
        best = min(best, time.perf_counter() - start)
    return best, result


@contextlib.contextmanager
def on_cores(count):
    allowed = psutil.Process().cpu_affinity()
    psutil.Process().cpu_affinity(allowed[:count])
    try:
        yield
    finally:
        psutil.Process().cpu_affinity(allowed)


def cold_start(*arguments):
    """Seconds and peak memory of a streambank command, in a new process."""
    found = subprocess.run([sys.executable, "-c", _MEASURE, *CLI, *arguments], capture_output=True, text=True)
    if found.returncode:
        raise RuntimeError(f"streambank {arguments[0]} failed:\n{found.stderr}")
    return [float(each) for each in found.stdout.split()]


@dataclass
class Peers:
    """Runs `peers.py` in the peers' own environment; or here, with plain hooks alone, if there is none."""

    python: str | None
    process: subprocess.Popen | None = field(default=None, repr=False)

    @property
    def names(self):
        return ["plain hooks", "nnsight", "TransformerLens"] if self.python else ["plain hooks"]

    @property
    def residual_names(self):
        """With interp-engine, for the jobs that it does: capturing the residual stream, and steering."""
        return self.names + ["interp-engine"] * bool(self.python)

    def __call__(self, function, **arguments):
        import torch

        from . import peers

        if self.python is None:
            return getattr(peers, function)(**arguments)
        if self.process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self.process = subprocess.Popen([self.python, peers.__file__], **pipes)
        with tempfile.NamedTemporaryFile() as file:
            torch.save({"function": function, "arguments": arguments}, file.name)
            print(file.name, file=self.process.stdin, flush=True)
            if not self.process.stdout.readline():
                raise RuntimeError(f"the peers' process died in {function}")
            return torch.load(file.name)

    def close(self):
        if self.process:
            self.process.communicate()
            self.process = None


def require_close(ours, theirs, dtype, what, rounding=0):
    """They must agree to 1e-3 of their spread in float32; to a tenth of their size, and `rounding`, in bfloat16."""
    import numpy as np

    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    gap, size = np.sqrt(np.mean((ours - theirs) ** 2)), np.sqrt(np.mean(theirs**2))
    if not gap <= (1e-3 * theirs.std() if dtype == "float32" else np.hypot(0.1 * size, rounding)):
        raise AssertionError(f"{what}: outputs differ by {gap:.3g}, on values of size {size:.3g}")


def tables(rows):
    head = "| Case | Ours | Against | Result | Target | Notes |\n|---|---|---|---|---|---|\n"
    jobs = dict.fromkeys(row.job for row in rows)
    return "\n".join(
        f"### {job}\n\n{head}" + "".join(row.markdown() + "\n" for row in rows if row.job == job) for job in jobs
    )
