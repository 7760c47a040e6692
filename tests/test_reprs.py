"""Public objects do not print the data that they hold."""

import tiny

import streambank as sb


def test_reprs_are_short(ds):
    means = sb.mean_activations(ds)
    assert repr(sb.Project(means)) == "Project(vectors=<layer: 4, position: 5, hidden: 32>)"
    assert repr(sb.read_rows(tiny.make_rows(50))) == "<50 rows of question, answer, label, size>"
    swap = sb.Replace(ds, donors=list(range(200)))
    edits = [swap, swap.at(range(4)), sb.Steer(means), sb.Restore("answer", ds), sb.PathPatch(ds, ds.trial.values)]
    others = [sb.Circuit({"CC": [(1, 1)] * 50}, ds), sb.Activation(1, "CC", means), sb.TokenDataset(ds, 1)]
    assert max(len(repr(each)) for each in edits + others) < 300
