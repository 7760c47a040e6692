"""Every job gives the CPU's result on one stand-in GPU, and on a model split over two."""

import numpy as np
import pytest
import reference as ref
import tiny
import torch
import transformers as hf

import streambank as sb
from benchmarks import fake_gpu
from streambank.activations import probing as analyses
from streambank.workers.executors.local_model import runner_of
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
    named = sb.extract(model, tiny.make_rows(6), out=out / "named", all_tokens=False, **options)
    vector, grid = np.linspace(-1, 1, 32), {"layers": ["embed", 0, 1, 2, 3], "positions": ["PANL", "CC"]}
    edits = [
        (sb.Steer(vector, [2], during_generation=True), grid | {"generate": 2}),
        (sb.Replace(data, donors=[1, 2, 3, 4, 5, 0]), grid),
        (sb.Restore("answer", data), grid),
        *[(sb.Knockout("later", "answer", 2), {})] * knockout,
    ]
    found = [sb.sweep(data, edit, readout=tiny.CHOICES, model=model, **more).logits for edit, more in edits]
    found.append(sb.generate(model, tiny.make_rows(6), template=tiny.TEMPLATE, max_new_tokens=3).token_logprob)
    with sb.steering(model, vector, layers=[0, 3]), torch.no_grad():
        ids = torch.tensor([[5, 6, 7]], device=model.get_input_embeddings().weight.device)
        found.append(model(ids).logits.float().cpu().numpy())
    return [np.asarray(each) for each in (data.resid, sb.tokens(data), named.resid, *found)]


@pytest.mark.parametrize(
    ("name", "count"), [("qwen2", 1), ("gemma3", 1), ("gemma3", 2), ("gemma2", 2), ("gpt-neox", 2), ("bloom", 1)]
)
def test_model_jobs(models, tmp_path, name, count):
    model, fast = hf.AutoModelForCausalLM.from_pretrained(models(name)), name not in tiny.PLAIN
    expected = every_job(model, tmp_path / "cpu", fast)
    with fake_gpu.cards():
        fake_gpu.place(model, ref.blocks(model), count)
        runner = runner_of(resolve(model))
        assert runner.device.type == "cuda" and (runner.packed is not None) == fast
        for found, wanted in zip(every_job(model, tmp_path / "gpu", fast), expected):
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
