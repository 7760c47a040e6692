"""Find GPT-2's circuit for the indirect object, working back from the logits. (From Wang et al., 2023.)

Usage: python examples/ioi_circuit.py [map.png]
"""

import random
import sys

import streambank as sb

NAMES = [
    *("John", "Mary", "Tom", "Anna", "James", "Sarah", "David", "Laura", "Paul", "Emma", "Mark", "Alice", "Kevin"),
    *("Rachel", "Brian", "Megan", "Eric", "Lisa", "Adam", "Amy", "Ryan", "Nicole", "Jason", "Emily", "Scott", "Erin"),
    *("Daniel", "Karen", "Robert", "Susan"),
]
STORIES = [
    "Then, {a} and {b} walked to the {place}. {giver} handed a {thing} to",
    "Later, {a} and {b} met at the {place}. {giver} wanted to give a {thing} to",
    "After {a} and {b} left the {place}, {giver} gave a {thing} to",
    "When {a} and {b} found a {thing} at the {place}, {giver} chose to give it to",
    "Then, {a} and {b} talked for an hour, and at last {giver} said to",
]


def prompts(count):
    """Trials, and a donor for each that has three other names."""
    draw, rows, others = random.Random(0), [], []
    for i in range(count):
        io, s, a, b, c = draw.sample(NAMES, 5)
        scene = {"place": draw.choice(["store", "park", "school"]), "thing": draw.choice(["book", "ring", "drink"])}
        story = STORIES[i % len(STORIES)]
        rows.append({"text": story.format(a=(io, s)[i % 2], b=(s, io)[i % 2], giver=s, **scene), "giver": s, "io": io})
        others.append({"text": story.format(a=a, b=b, giver=c, **scene), "giver": c})
    prompt = {"template": "{text}", "inside": {"giver#-1": "text"}}
    return [sb.tokenize("openai-community/gpt2", each, **prompt) for each in (rows, others)]


def paths(trials, others, position, to=None, layers=None):
    """Each head's effect along one path, as a share of the clean logit difference."""
    edit = sb.PathPatch(others, donors=others.trial, to=to)
    readout = {"io": " {io}", "s": " {giver}"}
    result = sb.sweep(trials, edit, layers=layers, positions=[position], readout=readout, correct="io")
    return (result.logit_diff_change / result.clean_logit_diff).squeeze("position").rename("share of logit difference")


def strongest(effects, count):
    return effects.to_series().nsmallest(count).index.tolist()


if __name__ == "__main__":
    trials, others = prompts(40)
    direct = paths(trials, others, "tokens[-1]")
    movers = strongest(direct, 3)
    inhibitors = strongest(paths(trials, others, "tokens[-1]", {"queries": movers}), 4)
    induction = strongest(paths(trials, others, "giver#-1", {"values": inhibitors}), 4)
    print("Name movers:", movers, "\nTheir queries come from:", inhibitors, "\nWhose values come from:", induction)
    sb.plot(direct, kind="heatmap", path=sys.argv[1] if len(sys.argv) > 1 else "circuit.png")
