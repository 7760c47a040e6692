"""Find GPT-2's circuit for the indirect object, working back from the logits. (From Wang et al., 2023.)

Usage: python examples/ioi_circuit.py [map.png]
"""

import random
import sys

import streambank as sb

NAMES = ["John", "Mary", "Tom", "Anna", "James", "Sarah", "David", "Laura", "Paul", "Emma", "Mark", "Alice"]
TEMPLATE = "Then, {first} and {second} went to the {place}. {giver} gave a {thing} to"


def prompts(count):
    """Trials, and a donor for each that has three other names."""
    draw, rows, others = random.Random(0), [], []
    for i in range(count):
        io, s, a, b, c = draw.sample(NAMES, 5)
        scene = {"place": draw.choice(["store", "park", "school"]), "thing": draw.choice(["book", "ring", "drink"])}
        rows.append(scene | {"first": (io, s)[i % 2], "second": (s, io)[i % 2], "giver": s, "io": io})
        others.append(scene | {"first": a, "second": b, "giver": c})
    return [sb.tokenize("openai-community/gpt2", each, template=TEMPLATE, bos=True) for each in (rows, others)]


def paths(trials, others, position, to=None):
    """Each head's effect along one path, as a share of the clean logit difference."""
    edit = sb.PathPatch(others, donors=others.trial, to=to)
    result = sb.sweep(trials, edit, positions=[position], readout={"io": " {io}", "s": " {giver}"}, correct="io")
    return (result.logit_diff_change / result.clean_logit_diff).squeeze("position").rename("share of logit difference")


def strongest(effects, count):
    return effects.to_series().nsmallest(count).index.tolist()


if __name__ == "__main__":
    trials, others = prompts(40)
    direct = paths(trials, others, "tokens[-1]")
    movers = strongest(direct, 3)
    inhibitors = strongest(paths(trials, others, "tokens[-1]", {"queries": movers}), 4)
    induction = strongest(paths(trials, others, "giver", {"values": inhibitors}), 4)
    print("Name movers:", movers, "\nTheir queries come from:", inhibitors, "\nWhose values come from:", induction)
    sb.plot(direct, kind="heatmap", path=sys.argv[1] if len(sys.argv) > 1 else "circuit.png")
