"""Where does GPT-2 carry a fact? (The method is from Meng et al., 2022.)

Noise corrupts the subject, and each clean activation is put back in turn.
Usage: python examples/causal_tracing.py [map.png]
"""

import sys

import streambank as sb

FACT = {"prompt": "The Eiffel Tower is located in the city of", "subject": "Eiffel Tower"}
NOISE = 0.4  # about three times the spread of GPT-2's token embeddings


def tracing(repeats=10):
    rows = [FACT] * repeats  # each repeat gets noise of its own
    trials = sb.tokenize("openai-community/gpt2", rows, template="{prompt}", inside={"subject": "prompt"})
    return sb.sweep(trials, sb.Restore("subject", noise=NOISE), positions="each", readout=[" Paris"])


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else "tracing.png"
    sb.plot(tracing(), "logit_diff_recovery", kind="heatmap", path=path)
    print(path)
