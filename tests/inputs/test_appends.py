import streambank as sb
from streambank.inputs.labels import fill_from_labels
from streambank.inputs.positions import Layout


def test_an_append_may_bring_more_turns(model, tmp_path):
    short = [{"role": "user", "content": "red"}]
    long = [*short, {"role": "assistant", "content": "blue"}, {"role": "user", "content": "stone"}]
    options = {"messages": "messages", "positions": ["user#-1[-1]", "tokens[-2:]"], "layers": [0]}
    sb.extract(model, [short], out=tmp_path / "parts", **options)
    parts = sb.extract(model, [short, long], out=tmp_path / "parts", append=True, **options)
    whole = sb.extract(model, [short, long], out=tmp_path / "whole", **options)
    assert parts.token_index.variable.equals(whole.token_index.variable) and parts.sizes["position"] == 3
    assert float(abs(parts.resid - whole.resid).max()) < 1e-5
    assert (Layout.of(parts).ranges("assistant")[1] > 0).tolist() == [False, True]


def test_an_append_keeps_how_cells_were_typed(model, tmp_path):
    for lines in ("red,True\n", "red,True\nblue,false\n", "stone,TRUE\n"):
        (tmp_path / "a.csv").write_text("text,truth\n" + lines)
        data = sb.extract(model, tmp_path / "a.csv", layers=[0], out=tmp_path / "a", append=True)
    assert fill_from_labels("{truth}", data) == ["True", "false", "TRUE"]
