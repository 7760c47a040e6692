"""A stored result is reused only if the same thing would be computed: change each argument of each call in turn."""

import inspect
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import xarray as xr

import streambank as sb

# They say where and whether the work is done, and not what it is.
NO_PART = {"out", "dry_run", "append", "workers", "gpus_per_worker", "address", "trust_remote_code", "revision"}
VECTOR = np.linspace(-1, 1, 32)
CHAT = [{"role": "user", "content": "{question} {answer}"}]


@pytest.fixture(scope="module")
def changes(models):
    rows = [
        row | {"talk": [{"role": "user", "content": row["question"]}], "part": row["question"][-4:]}
        for row in tiny.make_rows(4)
    ]
    shared = {
        "model": [models("qwen2")],
        "template": ["A " + tiny.TEMPLATE, tiny.TEMPLATE.replace("{FCC=:} low", ":{FCC= low}")],
        "messages": [{"messages": "talk", "template": None}],
        "chat": [{"template": CHAT, "chat": {"add_generation_prompt": False}}],
        "chat_date": [{"template": CHAT, "chat_date": "2020-02-02"}],
        "inside": [{"inside": {"part": "question"}}],
        "control_tokens": [True],
        "bos": [False],
        "dtype": ["bfloat16"],
        "tokenizer": [tiny.make_tokenizer(size=280)],
        "edits": [[], [sb.Steer(VECTOR, 2).at(0)], [sb.Steer(-VECTOR).at(0)], [sb.Steer(VECTOR).at(0, "tokens[1]")],
                  [sb.Steer(VECTOR).at(0, during_generation=True)], [sb.Project(VECTOR).at(0)],
                  [sb.Steer(VECTOR).at(1)]],
        "allow_other_model": [True],
    }  # fmt: skip
    others = [rows[:3], rows[::-1], [row | {"label": 5} for row in rows]]
    reading = {
        "readout": [[" low", " red"], [" low river", " high"]],
        "whole": [True],
        "stop": ["e"],
        "temperature": [0.5],
        "top_p": [0.5],
        "samples": [2],
        "seed": [1],
    }
    base = {"model": models("llama"), "template": tiny.TEMPLATE, "edits": [sb.Steer(VECTOR).at(0)]}
    generating = base | {"readout": [" low", " high"], "temperature": 1.0}
    measure = {"a": sb.Activation(2, "tokens[-1]", VECTOR)}
    return {
        sb.extract: (
            base | {"rows": rows},
            shared | {"rows": others, "positions": [["tokens[-2]"]], "layers": [[1]], "all_tokens": [False],
                      "sites": [["resid", "mlp"], "heads"]},
        ),
        sb.generate: (
            generating | {"rows": rows, "max_new_tokens": 3},
            shared | reading | {"rows": others, "max_new_tokens": [2]},
        ),
        sb.sweep: (
            generating | {"trials": rows, "edit": sb.Noise(1), "layers": [1], "generate": 2, "measure": measure},
            shared | reading | {
                "trials": others,
                "edit": [sb.Noise(2), sb.Noise(1, seed=1), sb.Freeze()],
                "layers": [[2], {"1": [1, 2]}],
                "positions": [{"tokens[-1]": "tokens[-2]"}],
                "values": [[0, 1]],
                "correct": [" high"],
                "measure": [{"a": sb.KL()}, {"a": sb.Activation(3, "tokens[-1]", VECTOR)}, {"b": measure["a"]},
                            {"a": sb.Activation(2, "tokens[-2]", VECTOR)},
                            {"a": sb.Activation(2, "tokens[-1]", -VECTOR)}],
                "site": ["mlp"],
                "heads": [[1]],
                "neurons": [[1]],
                "method": [{"method": "gradient", "generate": 0, "temperature": None}],
                "steps": [{"steps": 1, "method": "gradient", "generate": 0, "temperature": None}],
                "top": [3],
                "groups": ["label"],
                "generate": [3],
            },
        ),
    }  # fmt: skip


def is_refused_or_fresh(call, out):
    fresh = call(out.with_name("fresh")).load()
    shutil.rmtree(out.with_name("fresh"))
    try:
        second = call(out)
    except sb.StreambankError as error:
        return "another `out`" in str(error)
    xr.testing.assert_allclose(second, fresh)
    return True


@pytest.mark.parametrize("function", [sb.extract, sb.generate, sb.sweep])
def test_each_argument(changes, function, tmp_path):
    base, changed = changes[function]
    assert set(changed) == set(inspect.signature(function).parameters) - NO_PART
    first = function(**base, out=tmp_path / "out")
    xr.testing.assert_identical(function(**base, out=tmp_path / "out"), first)
    for name, values in changed.items():
        for value in values:
            options = base | (value if isinstance(value, dict) and name in value else {name: value})
            assert is_refused_or_fresh(lambda out, own=options: function(**own, out=out), tmp_path / "out"), name


def test_what_an_edit_finds_through_its_trials(model, tmp_path):
    """The calls are alike to the letter; only a stored position, or the donors' tokens, have moved."""

    def trials(key, seed=0):
        return sb.tokenize(model, tiny.make_rows(3, seed), template=tiny.TEMPLATE, positions={"key": key, "CC": "CC"})

    edits = [
        lambda key, _: (trials(key), sb.Knockout("CC", "key")),
        lambda key, _: (trials(key), sb.Knockout("CC", "tokens[1:]", spare=("CC", "key"))),
        lambda _, seed: (trials("PANL"), sb.Replace(trials("PANL", seed), donors=[1, 2, 0])),
        lambda key, _: (trials("PANL"), sb.Replace(trials(key), donors=[1, 2, 0])),
    ]
    for i, edit in enumerate(edits):
        sb.sweep(*edit("PANL", 0), readout=tiny.CHOICES, out=tmp_path / str(i))
        with pytest.raises(sb.StreambankError, match="another `out`"):
            sb.sweep(*edit("FCC", 1), readout=tiny.CHOICES, out=tmp_path / str(i))


@pytest.mark.parametrize("name", ["extract", "sweep", "generate"])
def test_format_1_resumes(name, tmp_path):
    """Each fixture is the plan of a call that the first release began."""
    out = shutil.copytree(Path(__file__).parent / "format-1" / f"begun-{name}.zarr", tmp_path / "begun")
    model, rows = tiny.REAL["real-gpt2"], [{"text": "Rome is in", "n": 1}, {"text": "Lima is in", "n": 2}]
    call = {
        "extract": lambda out: sb.extract(model, rows, layers=[1], all_tokens=False, out=out).resid,
        "generate": lambda out: sb.generate(model, rows, max_new_tokens=2, stop=".", out=out).token_logprob,
        "sweep": lambda out: (
            sb.sweep(
                rows,
                sb.Steer(0.5, [1, 2]),
                model=model,
                layers=[9],
                positions=["text[-1]"],
                readout=[" Italy", " Peru"],
                out=out,
            ).logits
        ),
    }[name]
    np.testing.assert_allclose(call(out), call(tmp_path / "fresh"), atol=1e-4)
    assert not sb.verify(out)
    if name == "sweep":  # the first release's null edit showed no noise, and its errors had no intervals
        edit, options = sb.Steer(0.5, [1, 2]), {"layers": [9], "positions": ["text[-1]"], "model": model}
        again = sb.sweep(rows, edit, readout=[" Italy", " Peru"], out=out, **options)
        assert again.logit_diff_change_floor.isnull().all() and "logit_diff_change_low" in again
