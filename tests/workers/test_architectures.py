"""Extraction, every edit and generation, against plain hooks, on every architecture."""

import numpy as np
import pytest
import reference as ref
import tiny
import torch
from tiny import REAL

import streambank as sb
from streambank.workers.executors.local_model import runner_of
from streambank.workers.model.spec import resolve


@pytest.fixture(scope="module", params=[*tiny.CONFIGS, "qwen3.5", *REAL])
def case(request, models, tmp_path_factory):
    name = models(request.param)
    rows = tiny.make_rows(3 if request.param in REAL else 5)
    path = tmp_path_factory.mktemp("case") / "acts.zarr"
    data = sb.extract(name, rows, template=tiny.TEMPLATE, positions=tiny.POSITIONS, out=path, dtype="float32")
    return Case(request.param, name, data.load())


class Case:
    def __init__(self, kind, name, data):
        self.kind, self.name, self.data = kind, name, data
        self.last = data.attrs["n_layers"] - 1
        self.swept = data.isel(trial=[0] if kind in REAL else [0, 1, 2])

    def sweep(self, edit, **options):
        result = sb.sweep(self.swept, edit, readout=tiny.CHOICES, **options)
        assert float(result.noise_floor.max()) < 1e-3
        return result

    def trials(self):
        return [(row, ref.ids_of(self.data, row)) for row in range(self.swept.sizes["trial"])]

    def at(self, row, position):
        return int(self.data.token_index.sel(position=position)[row])

    def check(self, result, row, cell, *args, variable="logits", **options):
        logits = ref.run(self.name, ref.ids_of(self.data, row), *args, **options)[0]
        found = result[variable].isel(trial=row).sel(cell)
        np.testing.assert_allclose(found, logits[result.choice_token.values[row]], atol=1e-3, rtol=0, err_msg=str(cell))
        return logits


def test_the_fast_path_serves_all_but_the_models_known_to_need_plain_passes(case):
    assert (runner_of(resolve(case.name, "float32")).packed is None) == (case.kind in tiny.PLAIN)


def test_stored_values(case):
    view = sb.tokens(case.data, layers=["embed", *range(case.last + 1)]).values
    for row in range(case.data.sizes["trial"]):
        ids = ref.ids_of(case.data, row)
        expected = np.stack(list(ref.run(case.name, ids)[1].values()))
        assert ref.relative_error(view[row, :, : len(ids)], expected) < 1e-4
        assert np.isnan(view[row, :, len(ids) :]).all()
        assert ref.relative_error(case.data.resid.values[row], expected[1:, case.data.token_index.values[row]]) < 1e-4


def test_steer(case):
    vectors = sb.mean_activations(case.data).sel(layer=1, position="PANL") * 0.2
    layers, positions = ["embed", 0, case.last - 1, case.last], ["tokens[0]", "PANL", "CC"]
    result = case.sweep(sb.Steer(vectors, strength=[-2, 3]), layers=layers, positions=positions)
    assert result.logits.dims == ("trial", "layer", "position", "strength", "choice")
    for row, _ in case.trials():
        case.check(result, row, {}, variable="clean_logits")
        for i, (layer, position) in enumerate((layer, position) for layer in layers for position in positions):
            cell = {"layer": layer, "position": position, "strength": [-2, 3][i % 2]}
            logits = case.check(result, row, cell, {layer: ref.add(case.at(row, position), vectors * cell["strength"])})
            found = result.isel(trial=row).sel(cell)
            chances = torch.tensor(logits).softmax(0).numpy()
            assert logits[int(found.top_token)] > logits.max() - 1e-3
            assert float(found.choice_prob) == pytest.approx(
                chances[found.choice_token.values].sum(), rel=5e-3, abs=1e-12
            )


def test_mean_ablation_of_a_span_held_over_layers(case):
    means = sb.mean_activations(case.data).sel(position="answer[-1]")
    result = case.sweep(sb.Replace(means), layers={"early": [0, 1, 2]}, positions={"both": ["answer", "CC"]})
    for row, _ in case.trials():
        at = [*ref.span_of(case.data, row, "answer"), case.at(row, "CC")]
        case.check(
            result, row, {"layer": "early", "position": "both"}, {i: ref.put(at, means.sel(layer=i)) for i in range(3)}
        )


def test_swap(case):
    donors = [2, 2, 0][: case.swept.sizes["trial"]]
    result = case.sweep(sb.Replace(case.data, donors=donors), layers=["embed", 1, -1], positions=["PANL", "FCC", "CC"])
    assert result.donor.values.tolist() == donors
    for (row, _), donor in zip(case.trials(), donors):
        theirs = ref.run(case.name, ref.ids_of(case.data, donor))[1]
        for layer, span in [("embed", "PANL"), (1, "PANL"), (1, "FCC"), (case.last, "CC"), (case.last, "PANL")]:
            values = theirs[layer][ref.span_of(case.data, donor, span)]
            case.check(
                result,
                row,
                {"layer": layer, "position": span},
                {layer: ref.put(ref.span_of(case.data, row, span), values)},
            )


def test_restore(case):
    edit = sb.Restore("answer", calibration=case.data, min_trials=case.data.sizes["trial"])
    result = case.sweep(edit, layers=["embed", 0, 2, -1], positions=["tokens[0]", "answer[-1]", "PANL", "CC"])
    answers = [
        np.array(ref.ids_of(case.data, i))[ref.span_of(case.data, i, "answer")] for i in range(case.data.sizes["trial"])
    ]
    for row, ids in case.trials():
        span, clean = ref.span_of(case.data, row, "answer"), ref.run(case.name, ids)[1]
        corrupt = ref.mean_embeddings(span, answers, len(answers))
        case.check(result, row, {}, variable="corrupt_logits", embedding=corrupt)
        for layer, position in [
            ("embed", "answer[-1]"),
            (0, "tokens[0]"),
            (0, "answer[-1]"),
            (2, "PANL"),
            (case.last, "CC"),
        ]:
            at = case.at(row, position)
            case.check(
                result,
                row,
                {"layer": layer, "position": position},
                {layer: ref.put(at, clean[layer][at])},
                embedding=corrupt,
            )


def test_knockout(case):
    windowed = sb.Knockout("CC", ["question", "FCC"], window=3)
    if case.kind in tiny.NO_KNOCKOUT:
        with pytest.raises(sb.StreambankError, match="Knockout needs"):
            case.sweep(windowed)
        return
    result = case.sweep(windowed, layers=[0, 2, -1])
    later = case.sweep(sb.Knockout("later", "answer", window="all", spare=("PANL", "answer[-1]")))
    for row, ids in case.trials():
        edges = [(len(ids) - 1, key) for name in ("question", "FCC") for key in ref.span_of(case.data, row, name)]
        for layer in (0, 2, case.last):
            case.check(result, row, {"layer": layer}, cut=dict.fromkeys(range(layer - 1, layer + 2), edges))
        answer = ref.span_of(case.data, row, "answer")
        edges = [
            (q, k) for q in range(answer[-1] + 1, len(ids)) for k in answer if (q, k) != (answer[-1] + 1, answer[-1])
        ]
        case.check(later, row, {"layer": "all"}, cut=dict.fromkeys(range(case.last + 1), edges))


def test_generation_under_steering(case):
    vector = sb.mean_activations(case.data).sel(layer=1, position="CC")
    result = case.sweep(
        sb.Steer(vector, strength=-1.5, during_generation=True), layers=[1], positions=["PANL"], generate=3
    )
    for row, ids in case.trials():
        at = [case.at(row, "PANL")]
        for token in result.generated.values[row].ravel():
            if token >= 0:
                logits = ref.run(case.name, ids, {1: ref.add(at, vector * -1.5)})[0]
                assert logits[token] > logits.max() - 1e-3
                at, ids = [*at, len(ids)], [*ids, token]


def test_generate(case):
    rows, template = tiny.make_rows(8), "Say how sure you are, low or high. " * 3 + "Question: {question}\nAnswer:"
    result = sb.generate(case.name, rows, template=template, max_new_tokens=4, dtype="float32")
    prompts = sb.tokenize(case.name, rows, template=template)
    for row in (0, 7):
        ids = ref.ids_of(prompts, row)
        for token, logprob in zip(result.generated.values[row], result.token_logprob.values[row]):
            if token >= 0:
                expected = torch.tensor(ref.run(case.name, ids)[0]).log_softmax(0)
                assert expected[token] > expected.max() - 1e-3
                assert logprob == pytest.approx(float(expected[token]), abs=1e-3)
                ids = [*ids, token]


@pytest.mark.parametrize("name", REAL.values())
def test_bfloat16_noise_does_not_fail_the_fast_paths_check(name):
    assert runner_of(resolve(name, "bfloat16")).packed is not None
