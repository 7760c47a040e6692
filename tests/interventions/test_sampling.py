import numpy as np
import pytest
import reference as ref
import tiny
import torch
from scipy.stats import chisquare

import streambank as sb
from streambank.interventions import generation
from streambank.workers.engine import budget
from streambank.workers.jobs import sampling

DRAW = {"template": tiny.TEMPLATE, "temperature": 0.9, "top_p": 0.9, "samples": 3, "seed": 5}


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.4, 1), (0.5, 0.7)])
def test_sampled_frequencies_match_the_models_probabilities(model, temperature, top_p, monkeypatch):
    monkeypatch.setattr(sampling, "FIRST_NUCLEUS", 2)
    options = {"temperature": temperature, "top_p": top_p, "samples": 4000, "max_new_tokens": 2}
    found = sb.generate(model, ["red river"], **options)
    prompt, tokens = ref.ids_of(found, 0), found.generated.values
    likeliest = np.bincount(tokens[:, 0]).argmax()
    for ids, drawn in [(prompt, tokens[:, 0]), ([*prompt, likeliest], tokens[tokens[:, 0] == likeliest, 1])]:
        chances = (torch.tensor(ref.run(model, ids)[0]).double() / temperature).softmax(0).numpy()
        order = np.argsort(-chances)
        nucleus = order[: np.searchsorted(chances[order].cumsum(), top_p) + 1]
        assert np.isin(drawn, nucleus).all()
        bins = np.minimum(8 * (chances[nucleus].cumsum() - chances[nucleus]) / chances[nucleus].sum(), 7).astype(int)
        seen, expected = (
            np.bincount(bins, each[nucleus]) for each in (np.bincount(drawn, minlength=len(order)), chances)
        )
        assert chisquare(seen[expected > 0], expected[expected > 0] / expected.sum() * len(drawn)).pvalue > 0.001
    own = torch.tensor(ref.run(model, prompt)[0]).log_softmax(0)[tokens[:, 0]]
    np.testing.assert_allclose(found.token_logprob[:, 0], own, atol=1e-4)


def test_draws_depend_only_on_the_seed_the_prompt_and_the_sample(model, monkeypatch):
    rows = tiny.make_rows(6)
    found = sb.generate(model, rows, max_new_tokens=6, **DRAW)
    assert found.sample.values.tolist() == [0, 1, 2] * 6 and len(set(found.completion.values)) == 18
    assert not found.generated.equals(sb.generate(model, rows, max_new_tokens=6, **DRAW | {"seed": 6}).generated)
    monkeypatch.setattr(generation, "JOB_PROMPTS", (2, 2))
    monkeypatch.setattr(budget, "CPU_TOKENS", 40)
    np.testing.assert_array_equal(sb.generate(model, rows[2:], max_new_tokens=6, **DRAW).generated, found.generated[6:])
    swept = sb.sweep(rows, sb.Steer(1, [0, 1e-5, 3]), model=model, layers=[1], generate=6, **DRAW).squeeze()
    for same in (swept.clean_generated, swept.generated[:, 0], swept.generated[:, 1]):
        np.testing.assert_array_equal(same, found.generated)
    assert (swept.generated[:, 2] != swept.clean_generated).any() and int(swept.n) == 6


def test_a_generation_is_rows_with_its_exact_ids(model, tmp_path):
    traces = sb.generate(model, tiny.make_rows(4), max_new_tokens=8, out=tmp_path / "traces", **DRAW)
    data = sb.extract(model, traces, positions=["answer[-1]", "completion[-1]"], out=tmp_path / "acts")
    ids = [ref.ids_of(traces, i) + traces.generated.values[i, : int(traces.n_generated[i])].tolist() for i in range(12)]
    assert [ref.ids_of(data, i) for i in range(12)] == ids and data.sample.values.tolist() == [0, 1, 2] * 4
    result = sb.sweep(traces.isel(trial=[7, 2]), sb.Steer(0), layers=[0], measure={"loss": sb.Loss("completion")})
    np.testing.assert_allclose(result.clean_loss, -traces.logprob[[7, 2]], atol=1e-4)
    assert result.trial.values.tolist() == [7, 2]


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"top_p": 0}, {"samples": 0}, {"seed": 0.5}, {"temperature": 0, "samples": 2}]
)
def test_senseless_sampling_is_refused(model, options):
    with pytest.raises(sb.StreambankError, match=next(iter(options))):
        sb.generate(model, ["red"], **options)


def test_the_samples_of_a_prompt_are_one_group_however_few_the_prompts(model):
    traces = sb.generate(model, tiny.make_rows(6), template=tiny.TEMPLATE, samples=20, max_new_tokens=3)
    planned = sb.sweep(traces, sb.Noise(1), readout=tiny.CHOICES, dry_run=True)
    assert planned.group_id.values.tolist() == np.repeat(range(6), 20).tolist()
