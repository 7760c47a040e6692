import json

import pytest

import streambank as sb
from streambank.inputs.labels import fill_from_labels


def test_cells_are_read_out_as_typed_from_a_reopened_store(model, tmp_path):
    (path := tmp_path / "a.csv").write_text("text,truth,price,layer\nred,true,1.50,1\nblue,FALSE,2,NA\nx,True,1.5,3\n")
    sb.extract(model, path, layers=[0], out=tmp_path / "a")
    data = sb.open(tmp_path / "a")
    assert fill_from_labels("{truth} {price}", data) == ["true 1.50", "FALSE 2", "True 1.5"]
    assert fill_from_labels("{layer} {trial}", data.sel(trial=data.truth)) == ["1 0", "3 2"]
    assert fill_from_labels("{truth}", data.assign_coords(truth=~data.truth)) == ["False", "True", "False"]
    with pytest.raises(sb.StreambankError, match="Row 1 has no value"):
        fill_from_labels("{layer}", data)


def test_items_of_lists_are_reached_and_never_pasted_whole(model, tmp_path):
    row = {"messages": [{"role": "user", "content": "red"}], "aliases": ["Pear", "Plum"], "truth": True}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(row))
    trials = sb.tokenize(model, path, template="{messages.0.content} {truth}")
    assert trials.prompt_id.item() == sb.tokenize(model, ["red true"]).prompt_id.item()
    assert fill_from_labels("{messages.-1.role} {aliases.1} {truth}", trials) == ["user Plum true"]
    for template, message in {"{messages.0}": "is an object", "{aliases}": "is a list"}.items():
        with pytest.raises(sb.StreambankError, match=message):
            fill_from_labels(template, trials)
