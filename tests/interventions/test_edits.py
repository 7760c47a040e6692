"""What random programs don't reach: each edit's own forms and refusals."""

import numpy as np
import pytest
import reference as ref
import tiny
import xarray as xr

import streambank as sb

GRID = {"layers": [1], "positions": ["PANL"], "readout": tiny.CHOICES}


@pytest.fixture
def few(ds):
    return ds.isel(trial=slice(5))


def same(found, expected):
    np.testing.assert_allclose(found.logits.squeeze(), expected.logits.squeeze(), atol=1e-4)


def test_each_entry_of_a_vector_dimension_is_a_cell(ds, few):
    vectors = sb.steering_vectors(ds.isel(trial=slice(20, 50)), ds.isel(trial=slice(50, 80)), shuffles=3)
    result = sb.sweep(few, sb.Steer(vectors, [1, 4]), **GRID)
    assert result.logits.dims == ("trial", "layer", "position", "strength", "vector", "choice")
    assert result.control.values.tolist() == [False, True, True, True] and "logit_diff_change_p_value" in result
    one = vectors.sel(vector="shuffle 2")
    same(result.sel(vector="shuffle 2", strength=4), sb.sweep(few, sb.Steer(one, 4), **GRID))
    same(sb.sweep(few, sb.Project(vectors), **GRID).sel(vector="shuffle 2"), sb.sweep(few, sb.Project(one), **GRID))


def test_a_projection_takes_the_span_of_vectors_that_repeat_or_differ_in_size(few):
    a, b = np.random.default_rng(0).normal(size=(2, 32))
    spans = [xr.DataArray(np.array(each), dims=("vector", "hidden")) for each in ([a, b], [1e-9 * a, a + b, 0 * a, b])]
    same(*(sb.sweep(few, sb.Project(each), **GRID) for each in spans))


def test_noise_is_gaussian_and_belongs_to_its_trial(extract, tmp_path):
    def noise(name, rows, layer, seed=0):
        edits = [each.at(layer, ["PANL", "CC"]) for each in (sb.Replace(0), sb.Noise(2, seed))]
        data = extract(tmp_path / name, rows, edits=edits, positions=["PANL", "CC"], layers=[layer], all_tokens=False)
        return data.resid.values.reshape(-1, 64)

    rows = tiny.make_rows(150)
    found = noise("all", [*rows, rows[0]], 0)
    assert abs(found.mean()) < 0.06 and found.std() == pytest.approx(2, rel=0.03) and len(np.unique(found)) > 9600
    np.testing.assert_array_equal(noise("some", rows[140:], 2), found[140:150])
    assert not np.isin(noise("seed", rows[:3], 0, seed=1), found).any()


def test_restore_corrupts_with_noise(few):
    traced = sb.sweep(few, sb.Restore("answer", noise=sb.Noise(0.5, seed=2)), **GRID)
    by_parts = sb.sweep(few, sb.Freeze(), edits=[sb.Noise(0.5, seed=2).at("embed", "answer")], **GRID)
    same(traced, by_parts)
    np.testing.assert_allclose(traced.corrupt_logits, by_parts.clean_logits, atol=1e-4)
    assert abs(traced.corrupt_logits - traced.clean_logits).max() > 0.01


def test_changed_activations_go_back_into_their_own_prompts(ds, few):
    expected = sb.sweep(few, sb.Apply(lambda x: x / 2), **GRID)
    halved = ds.assign(resid=ds.resid / 2)
    for edit in (sb.Replace(halved), sb.Replace(halved, few.trial.values), sb.Replace(halved.resid)):
        same(sb.sweep(few, edit, **GRID), expected)
    every = GRID | {"positions": ["tokens"]}
    same(sb.sweep(few, sb.Replace(sb.tokens(few) / 2), **every), sb.sweep(few, sb.Apply(lambda x: x / 2), **every))
    one_layer = ds.assign(resid=ds.resid.where(ds.layer != 2, 0))
    with pytest.raises(sb.StreambankError, match="differ from its store"):
        sb.sweep(few, sb.Replace(one_layer, range(5, 10)), **GRID | {"positions": ["FCC"]})
    with pytest.raises(sb.StreambankError, match="other prompts"):
        sb.sweep(few, sb.Replace(halved.assign_coords(trial=ds.trial.values[::-1])), **GRID)


def test_a_donor_that_no_store_holds_is_computed(ds, few, extract, tmp_path):
    grid, donors = GRID | {"layers": [1, 3], "positions": ["PANL", "FCC", "CC"]}, [7, 7, 8, 9, 0]
    expected = sb.sweep(few, sb.Replace(ds, donors), **grid)
    sparse = {"rows": tiny.make_rows(10), "layers": [1], "all_tokens": False}
    same(sb.sweep(few, sb.Replace(extract(tmp_path / "plain", **sparse), donors), **grid), expected)
    edited = extract(tmp_path / "edited", **sparse, edits=[sb.Noise(1).at(0)])
    with pytest.raises(sb.StreambankError, match="made with edits"):
        sb.sweep(few, sb.Replace(edited, donors), **grid)


def test_another_checkpoints_values_are_taken_when_meant_and_recorded(few, extract, tmp_path, model):
    other = extract(tmp_path / "other", tiny.make_rows(5), model=tiny.save_model(tmp_path / "model", "llama", seed=1))
    for edit in (sb.Replace(other), sb.Steer(sb.mean_activations(other)), sb.Project(sb.mean_activations(other))):
        with pytest.raises(sb.StreambankError, match="allow_other_model"):
            sb.sweep(few, edit, **GRID)
        result = sb.sweep(few, edit, allow_other_model=True, **GRID)
        assert result.attrs["other_models"] == [other.model_id.values[0]]
    result = sb.sweep(few, sb.Replace(other), allow_other_model=True, **GRID).isel(trial=1)
    theirs = ref.put(ref.span_of(few, 1, "PANL"), other.resid.sel(trial=1, layer=1, position="PANL"))
    expected = ref.run(model, ref.ids_of(few, 1), {1: theirs})[0][result.choice_token.values]
    np.testing.assert_allclose(result.logits.squeeze(), expected, atol=1e-4)


def test_a_store_with_edits_is_appended_to_and_mended_only_under_them(extract, tmp_path):
    rows, edits = tiny.make_rows(12), [sb.Noise(1).at(0, "answer"), sb.Project(np.ones(32)).at([1, 2])]
    expected = extract(tmp_path / "whole", rows, edits=edits).load()
    assert abs(expected.resid.sel(layer=2).sum("hidden")).max() < 1e-4 and expected.attrs["edits"][0]["sd"] == 1
    extract(out := tmp_path / "parts", rows[:5], edits=edits)
    with pytest.raises(sb.StreambankError, match="edits"):
        extract(out, rows, append=True)
    extract(out, rows, edits=edits, append=True)
    for shard in out.glob("resid/c/*/0/0/0"):
        shard.unlink()
    with pytest.raises(sb.StreambankError, match="Run the call that made it"):
        sb.verify(out, repair=True)
    np.testing.assert_allclose(extract(out, rows, edits=edits, append=True).resid, expected.resid, atol=1e-4)


def test_a_function_is_resumed_only_under_a_version(few, tmp_path):
    for name, version in (("unknown", None), ("vouched", "1")):
        first = sb.sweep(few, sb.Apply(abs, version), **GRID, out=tmp_path / name)
    same(sb.sweep(few, sb.Apply(None.__eq__, "1"), **GRID, out=tmp_path / "vouched"), first)
    for name, version in (("unknown", None), ("vouched", "2")):
        with pytest.raises(sb.StreambankError, match="different function"):
            sb.sweep(few, sb.Apply(abs, version), **GRID, out=tmp_path / name)


@pytest.mark.parametrize(
    ("message", "edit", "edits"),
    [
        ("go in edits=", sb.Noise(1).at(), None),
        ("Say where", sb.Noise(1), [sb.Noise(1)]),
        ("one strength", sb.Noise(1), [sb.Steer(1, [1, 2]).at()]),
        ("can't be made in trial", sb.Noise(1), [sb.Noise(1).at(0, "answer[1]")]),
        ("after the prompt", sb.Noise(1), [sb.Restore("answer", noise=1).at(during_generation=True)]),
        ("corrupts in one way", sb.Restore("answer"), None),
        ("sd=-1", sb.Noise(-1), None),
        (r"gave the shape \(32,\)", sb.Apply(lambda x: x[0]), None),
        ("gave NoneType", sb.Apply(lambda x: None), None),
        ("non-finite", sb.Apply(lambda x: x / 0), None),
    ],
)
def test_refusals(few, message, edit, edits):
    with pytest.raises(sb.StreambankError, match=message):
        sb.sweep(few, edit, edits=edits, **GRID)
