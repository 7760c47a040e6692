"""Today's models, and what happens when one misbehaves."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference as ref
import tiny
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import streambank as sb
from streambank.workers.engine import attention, budget
from streambank.workers.engine.packed import PackedEngine
from streambank.workers.executors.local_model import runner_of
from streambank.workers.jobs.extract_passes import to_host
from streambank.workers.model import kernels, widening
from streambank.workers.model.spec import resolve

READ = {"readout": tiny.CHOICES, "layers": [1]}


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def test_a_config_without_a_dtype_gets_that_of_its_weights(model, extract, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    hf.AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16").save_pretrained(folder)
    change_config(folder, dtype=None)
    data = extract(tmp_path / "out", tiny.make_rows(3), model=folder)
    assert data.attrs["dtype"] == "bfloat16"
    loaded = hf.AutoModelForCausalLM.from_pretrained(folder)
    assert extract(tmp_path / "out", tiny.make_rows(3), model=loaded).model_id[0] == data.model_id[0]


def test_a_quantized_checkpoint_is_sized_by_its_bytes(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights = {name: each.to(torch.int8) if "proj" in name else each for name, each in weights.items()}
    save_file(weights, folder / "model.safetensors")
    change_config(folder, quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True})
    assert resolve(folder).weight_bytes() == sum(each.nbytes for each in weights.values())
    assert resolve(folder).weight_bytes() < 0.7 * resolve(model).weight_bytes()


def test_a_stream_wider_than_the_config_says_is_refused(model, extract, tmp_path):
    loaded = hf.AutoModelForCausalLM.from_pretrained(model)
    loaded.config.hidden_size = 16
    with pytest.raises(sb.UnsupportedModelError, match="no single residual stream of 16"):
        extract(tmp_path, tiny.make_rows(2), model=loaded)


@pytest.mark.parametrize("name", ["llama4", "longrope"])
def test_only_prompts_past_the_switch_get_plain_passes(models, name, monkeypatch):
    monkeypatch.setattr(budget, "CPU_TOKENS", 8192)
    rows = [f"{i} red river" for i in range(30)]  # packed, they reach far past the switch
    for texts, engine in [(rows, "packed"), ([*rows[:2], "red " * tiny.SWITCH], "plain")]:
        trials = sb.tokenize(models(name), texts)
        result = sb.sweep(trials, sb.Steer(0), **READ)
        assert result.attrs["engine"] == engine
        expected = ref.run(models(name), ref.ids_of(trials, -1))[0][result.choice_token.values[-1]]
        np.testing.assert_allclose(result.logits[-1].squeeze(), expected, atol=1e-3)


def test_a_fast_path_that_gives_nan_fails_its_check(model, monkeypatch, caplog):
    monkeypatch.setattr(attention, "_folded", lambda _, query, *rest: query * torch.nan)
    assert runner_of(resolve(hf.AutoModelForCausalLM.from_pretrained(model))).packed is None
    assert "plain full passes" in caplog.text


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")])
def test_running_out_of_memory_condemns_neither_the_fast_path_nor_later_calls(ds, model, monkeypatch, error):
    run, sizes, faults = PackedEngine.run, [], [error]

    def tight(self, runs, *args, **options):
        if faults:
            raise faults.pop()
        sizes.append(sum(run.size for run in runs))
        return run(self, runs, *args, **options)

    def job():
        sizes.clear()
        assert sb.sweep(ds.isel(trial=slice(60)), sb.Replace(0), positions=["CC"], **READ).attrs["engine"] == "packed"
        return max(sizes)

    monkeypatch.setattr(PackedEngine, "run", tight)
    sb.release()
    with pytest.raises(sb.StreambankError, match="leaves no room"):
        job()
    job()
    faults.append(error)
    assert job() <= 1024 < job()


def test_a_model_that_would_be_offloaded_is_refused(model, extract, tmp_path, monkeypatch):
    load = hf.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(hf.AutoModelForCausalLM, "from_pretrained", lambda *a, device_map, **k: load(*a, **k))
    sb.release()
    with pytest.raises(sb.StreambankError, match="would run on the CPU"):
        extract(tmp_path)


def test_only_the_compute_thread_touches_a_device_that_is_not_cuda():
    values = torch.arange(6.0)
    copy = to_host(values)
    assert not any(torch.is_tensor(cell.cell_contents) for cell in copy.__closure__)
    np.testing.assert_array_equal(copy(), np.arange(6))


def test_threads_take_turns(model, extract, tmp_path):
    def job(number, name):
        rows = tiny.make_rows(40, number % 2)
        if number < 2:
            return extract(tmp_path / f"{name}{number}", rows).resid.values
        return sb.generate(model, rows, template=tiny.TEMPLATE, max_new_tokens=4).token_logprob.values

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(job, range(4), ["together"] * 4))
    for number, found in enumerate(together):
        np.testing.assert_allclose(found, job(number, "alone"), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "copy_bytes"),
    [("llama", 0), ("gpt2", 0), ("gpt2", 1 << 30), ("gemma2", 1 << 30), ("mixtral", 0), ("bloom", 0)],
)
def test_widened_half_precision_is_as_exact_and_makes_no_slow_product(models, name, copy_bytes, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Products(TorchDispatchMode):
        slow = []

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            is_product = any(word in func.__name__ for word in ("mm", "linear", "attention"))
            if is_product and args[0].dtype == torch.bfloat16:
                rows = args[func.__name__.startswith("add")]
                self.slow += [func] * (rows.numel() > widening.FEW_ROWS * rows.shape[-1])
            return func(*args, **(kwargs or {}))

    def job(dtype):
        sb.release()
        options = {"model": models(name), "template": tiny.TEMPLATE, "dtype": dtype}
        return sb.sweep(tiny.make_rows(5), sb.Steer(0.1), positions=["PANL"], **READ, **options)

    exact = job("float32").logits
    monkeypatch.setattr(widening, "_is_native", lambda _: False)
    monkeypatch.setattr(kernels, "COPY_BYTES", copy_bytes)
    with Products():
        found = job("bfloat16")
    sb.release()
    in_check = name == "bloom"  # its fast path gets that far before it fails
    assert len(Products.slow) == in_check and found.attrs["engine"] == ("plain" if name == "bloom" else "packed")
    assert float(abs(found.logits - exact).median()) < 0.03 * float(exact.std())


def test_a_processor_without_bfloat16_is_recognised():
    code = "import torch; from streambank.workers.model.widening import is_emulated as f;"
    code += "assert f(torch.bfloat16, torch.device('cpu')) and not f(torch.float32, torch.device('cpu'))"
    limits = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        subprocess.run([sys.executable, "-c", code], env=os.environ | limits, check=True)
    assert not widening.is_emulated(torch.bfloat16, torch.device("cuda"))


def test_a_callers_autocast_changes_no_number(extract, tmp_path):
    with torch.autocast("cpu", torch.bfloat16):
        found = extract(tmp_path / "within", tiny.make_rows(3))
    np.testing.assert_allclose(found.resid, extract(tmp_path / "plain", tiny.make_rows(3)).resid, atol=1e-5)
