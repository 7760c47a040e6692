"""Remove GPT-2's direction for a subject's gender, and see what that costs on text that has nothing to do with it.

Usage: python examples/remove_direction.py [plot.png]
"""

import sys
import tempfile

import streambank as sb

WOMEN = ["woman", "girl", "mother", "sister", "aunt", "queen", "actress", "wife", "daughter", "lady"]
MEN = ["man", "boy", "father", "brother", "uncle", "king", "actor", "husband", "son", "gentleman"]
OTHERS = ["Water boils at a temperature of", "The train to Lyon leaves at", "Two and two make", "Green tea is rich in"]
GRID = {"layers": [0, 2, 4, 6, 8, 10], "positions": ["tokens"], "measure": {"kl": sb.KL()}}


def removal():
    """The sweep on held-out subjects, and the one on other text."""
    rows = [{"who": who, "pronoun": " she" if who in WOMEN else " he"} for who in WOMEN + MEN]
    with tempfile.TemporaryDirectory() as out:
        ds = sb.extract("openai-community/gpt2", rows, template="The {who} said that", bos=True, out=out)
        train, test = ds.sel(trial=ds.trial % 2 == 0), ds.sel(trial=ds.trial % 2 == 1)
        sides = (train.sel(trial=train.pronoun == pronoun) for pronoun in (" she", " he"))
        edit = sb.Project(sb.steering_vectors(*sides).squeeze("position", drop=True))
        effect = sb.sweep(test, edit, readout=[" she", " he"], correct="pronoun", **GRID)
    return effect, sb.sweep(OTHERS, edit, model="openai-community/gpt2", bos=True, **GRID)


if __name__ == "__main__":
    effect, cost = removal()
    table = effect[["logit_diff_change", "kl_change"]].assign(kl_elsewhere=cost.kl_change)
    print(table.squeeze(drop=True).to_dataframe())
    sb.plot(effect, "logit_diff_change", path=sys.argv[1] if len(sys.argv) > 1 else "removal.png")
