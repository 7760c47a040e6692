"""Every job gives the CPU's result on one stand-in GPU, and on a model split over two."""

import numpy as np
import pytest
import reference as ref
import tiny
import torch
import transformers as hf

import streambank as sb
from benchmarks import fake_gpu, gpu_counts
from streambank.activations import probing as analyses
from streambank.workers.executors.local_model import runner_of
from streambank.workers.model.sites import Site
from streambank.workers.model.spec import resolve


def test_the_stand_ins_refuse_what_cuda_refuses():
    with fake_gpu.cards():
        here, first, second = (torch.ones(3, device=device) for device in ("cpu", "cuda", "cuda:1"))
        wrong = [first.numpy, lambda: first + here, lambda: first @ second, lambda: here[first.long()]]
        for call in [*wrong, lambda: first.__setitem__(np.arange(3), second)]:
            with pytest.raises((RuntimeError, TypeError), match="cuda|CPU"):
                call()
        assert (first + here.sum()).to(second).device == torch.device("cuda:1")


def every_job(model, out, knockout):
    options = {"template": tiny.TEMPLATE, "positions": tiny.POSITIONS}
    data = sb.extract(model, tiny.make_rows(6), out=out / "all", **options)
    sites = ["resid", "heads", *["pattern"] * knockout]
    named = sb.extract(model, tiny.make_rows(6), out=out / "named", all_tokens=False, sites=sites, **options)
    vector, grid = np.linspace(-1, 1, 32), {"layers": ["embed", 0, 1, 2, 3], "positions": ["PANL", "CC"]}
    edits = [
        (sb.Steer(vector, [2], during_generation=True), grid | {"generate": 2}),
        (sb.Replace(data, donors=[1, 2, 3, 4, 5, 0]), grid),
        (sb.Restore("answer", data), grid),
        *[(sb.Knockout("later", "answer", 2), {})] * knockout,
        *[(sb.Knockout("CC", "answer"), {"heads": [1], "layers": [1, 3]})] * knockout,
        *[(sb.PathPatch(data, [1, 2, 3, 4, 5, 0], {"queries": [(3, 1)]}), {"heads": [1], "layers": [0]})] * knockout,
        (sb.Steer(0.5), {"site": "mlp", "method": "gradient"}),
    ]
    found = [sb.sweep(data, edit, readout=tiny.CHOICES, model=model, **more).logits for edit, more in edits]
    found.append(sb.generate(model, tiny.make_rows(6), template=tiny.TEMPLATE, max_new_tokens=3).token_logprob)
    with sb.steering(model, vector, layers=[0, 3]), torch.no_grad():
        ids = torch.tensor([[5, 6, 7]], device=model.get_input_embeddings().weight.device)
        found.append(model(ids).logits.float().cpu().numpy())
    return [np.asarray(each) for each in (data.resid, sb.tokens(data), *(named[site] for site in sites), *found)]


@pytest.mark.parametrize(("name", "count"), [("qwen2", 1), ("gemma3", 2), ("gemma2", 2), ("gpt-neox", 2), ("bloom", 1)])
def test_model_jobs(models, tmp_path, name, count):
    model, fast = hf.AutoModelForCausalLM.from_pretrained(models(name)), name not in tiny.PLAIN
    expected = every_job(model, tmp_path / "cpu", fast)
    with fake_gpu.cards():
        fake_gpu.place(model, ref.blocks(model), count)
        runner = runner_of(resolve(model))
        assert runner.device.type == "cuda" and (runner.packed is not None) == fast
        for found, wanted in zip(every_job(model, tmp_path / "gpu", fast), expected):
            np.testing.assert_allclose(found, wanted, atol=1e-3)


def test_gradients_cross_cards(model):
    """A subspace's are packed, and a knockout's are padded."""
    loaded, trials = (
        hf.AutoModelForCausalLM.from_pretrained(model),
        sb.tokenize(model, tiny.make_rows(16), template=tiny.TEMPLATE),
    )
    options = {"readout": tiny.CHOICES, "model": loaded}

    def jobs():
        fit = {"donors": np.arange(16) ^ 1, "layer": 0, "position": "CC", "steps": 2, "shuffles": 0}
        cut = sb.sweep(trials.isel(trial=[0, 1]), sb.Knockout("CC", "answer"), method="gradient", steps=1, **options)
        return sb.fit_subspace(trials, trials, **fit, **options).values, cut.logits.values

    expected = jobs()
    with fake_gpu.cards():
        fake_gpu.place(loaded, ref.blocks(loaded), 2)
        for found, wanted in zip(jobs(), expected):
            np.testing.assert_allclose(found, wanted, atol=1e-3)


@pytest.mark.parametrize("trials", [40, 200])  # the dual form, and the primal
def test_probes(ds, monkeypatch, trials):
    data = ds.isel(trial=slice(trials), layer=[1], position=[2]).load()
    data = data.assign_coords(pair=("trial", np.arange(trials) // 2))
    expected = sb.probe(data, ["size", "label"], groups="pair")
    monkeypatch.setattr(analyses, "_device", lambda *_: "cuda")
    with fake_gpu.cards():
        found = sb.probe(data, ["size", "label"], groups="pair")
    np.testing.assert_allclose(found.score, expected.score, atol=1e-3)


def test_the_engine_suits_a_gpu():
    """At a third of the depth, with a card so full that the generating sweep must keep within its budget."""
    found, _ = gpu_counts.measure(trials=2, free=0.6e9, depth=18)
    assert len(found) == 10 and found["extraction"]["causal calls"]
    for name, job in found.items():
        assert job["refused calls"] == job["cuDNN plans"] == 0, name
        assert job["blocking copies"] < 0.5 and job["torch calls"] <= 140, name
    assert (
        found["generating sweep"]["budget"] / 2
        < found["generating sweep"]["held"]
        <= found["generating sweep"]["budget"]
    )


def test_thousands_of_runs_share_a_read_of_the_unembedding():
    found, _ = gpu_counts.measure(trials=110, only=["last-token sweep"], depth=8, template="{question}{PANL=\n}{CC=:}")
    assert found["last-token sweep"]["unembeddings"] <= 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_long_prompts_take_the_causal_and_the_masked_kernels(models, tmp_path, dtype):
    model = hf.AutoModelForCausalLM.from_pretrained(models("gemma3"), dtype=dtype)
    rows = [row | {"question": f"{i} " + "red river " * (130 + 9 * i)} for i, row in enumerate(tiny.make_rows(3))]
    with fake_gpu.cards() as counts:
        fake_gpu.place(model, ref.blocks(model), 1)
        sb.generate(model, rows[:1], template="{answer}", max_new_tokens=1)
        in_check = counts.pop(
            "refused causal calls", 0
        )  # each call checks a loaded model on transformers' own attention
        data = sb.extract(model, rows, template=tiny.TEMPLATE, out=tmp_path)
    assert counts["causal calls"] and counts["refused causal calls"] == in_check and data.attrs["engine"] == "packed"
    for row, found in enumerate(sb.tokens(data).values):
        expected = np.stack(list(ref.run(models("gemma3"), ref.ids_of(data, row))[1].values()))[1:]
        gap = np.linalg.norm(found[:, : expected.shape[1]] - expected) / np.linalg.norm(expected)
        assert gap < {"float32": 1e-5, "bfloat16": 0.04}[dtype]


def test_the_fullest_card_sets_the_budget(model):
    loaded = hf.AutoModelForCausalLM.from_pretrained(model)
    with fake_gpu.cards(free=[1 << 30, 3_000_000]):
        fake_gpu.place(loaded, ref.blocks(loaded), 2)
        budget = runner_of(resolve(loaded)).budget
    keys = 2 * 2 * 2 * 8 * 4  # the second card's blocks; keys and values; heads; their width; bytes
    assert 0.5e6 < budget.bank_tokens() * keys < 1e6 and budget.bank_tokens([Site(3)]) < budget.bank_tokens([Site(0)])
