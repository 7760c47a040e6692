"""Does each token of a trace know how far into the trace it is? Usage: python examples/probe_trace.py [plot.png]"""

import sys
import tempfile
from pathlib import Path

import streambank as sb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "{question} Think step by step."}]


def scores(questions=20):
    rows = sb.read_rows(Path(__file__).with_name("answers.csv"), limit=2 * questions)
    traces = sb.generate(MODEL, rows, template=CHAT, dtype="float32", max_new_tokens=24, temperature=0.8, seed=0)
    with tempfile.TemporaryDirectory() as out:
        ds = sb.extract(MODEL, traces, dtype="float32", layers=[0, 7, 14, 21, 28], out=out)  # the traces' own token ids
        return sb.probe(sb.span_tokens(ds, "completion"), "span_offset", groups="question")


if __name__ == "__main__":
    sb.plot(scores(), path=sys.argv[1] if len(sys.argv) > 1 else "trace.png")
