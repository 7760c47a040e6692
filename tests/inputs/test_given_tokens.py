import pytest
import reference as ref
import tiny
from tokenizer_kinds import tokenizer_of

import streambank as sb
from streambank.inputs.trials import is_generation


@pytest.fixture(scope="module")
def generation(model):
    rows = tiny.make_rows(6)
    trials = sb.tokenize(model, rows, template=tiny.TEMPLATE)
    return sb.generate(model, rows, template=tiny.TEMPLATE, max_new_tokens=6).assign_coords(trials.coords)


@pytest.mark.parametrize("picked", [slice(None), [4, 1], 3])
def test_a_generation_gives_its_exact_ids(model, generation, picked):
    whole = generation.assign(n_generated=("trial", [6, 0, 3, 5, 2, 1]))
    trials = sb.tokenize(model, whole.isel(trial=picked))
    for row, trial in enumerate(whole.trial.values[picked].reshape(-1)):
        prompt, count = ref.ids_of(whole, trial), int(whole.n_generated[trial])
        assert ref.ids_of(trials, row) == prompt + whole.generated.values[trial, :count].tolist()
        assert ref.span_of(trials, row, "completion") == list(range(len(prompt), len(prompt) + count))
        assert ref.span_of(trials, row, "answer") == ref.span_of(whole, trial, "answer")
        assert all(trials[name][row].item() == whole[name][trial].item() for name in ("completion", "stopped", "size"))
    assert is_generation(whole.isel(trial=picked)) and not is_generation(trials)


def test_a_generation_and_a_store_are_rows_for_extraction(model, generation, tmp_path):
    data = sb.extract(model, generation, positions=["completion[-1]"], layers=[0], out=tmp_path)
    assert (data.token_index.values[:, 0] == generation.n_tokens.values + generation.n_generated.values - 1).all()
    assert sb.tokenize(model, data).prompt_id.values.tolist() == data.prompt_id.values.tolist()


def test_what_would_change_the_ids_is_refused(model, generation, ds):
    other = {"tokenizer": tokenizer_of("byte-level")}
    refused = [
        (generation, {"template": "{completion}"}, "template can't apply"),
        (generation, other, "another tokenizer"),
        (ds, other, "another tokenizer"),
        (generation.drop_vars("token_id"), {}, "Generate it again"),
        (generation.isel(step=slice(1, None)), {}, "not along `step`"),
    ]
    for rows, options, message in refused:
        with pytest.raises(sb.StreambankError, match=message):
            sb.tokenize(model, rows, **options)
