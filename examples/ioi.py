"""Where does GPT-2 keep the indirect object? (The task is from Wang et al., 2023.)

Each clean activation is patched into the corrupted prompt in turn. Usage: python examples/ioi.py [map.png]
"""

import sys
import tempfile

import streambank as sb

TEMPLATE = "After John and Mary went to the store, {giver} gave a bottle of milk to"
LAYERS = ["embed", *range(11)]  # the input of each block


def patching_map():
    """(layer, position): 0 is the corrupted prompt's logit difference, and 1 the clean one's."""
    with tempfile.TemporaryDirectory() as out:
        rows = [{"giver": "Mary"}, {"giver": "John"}]
        ds = sb.extract("openai-community/gpt2", rows, template=TEMPLATE, bos=True, out=out)
        swap = sb.Replace(ds, donors=[1, 0])
        result = sb.sweep(ds, swap, layers=LAYERS, positions="each", readout=[" John", " Mary"])
    patched, plain = (
        each.sel(choice=" John") - each.sel(choice=" Mary") for each in (result.logits, result.clean_logits)
    )
    clean, corrupted = plain.values
    restored = (patched.sel(trial=1, drop=True) - corrupted) / (clean - corrupted)
    return restored.rename("share of the logit difference restored")


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else "ioi.png"
    sb.plot(patching_map(), kind="heatmap", path=path)
    print(path)
