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
    try:
        second = call(out)
    except sb.StreambankError as error:
        return "another `out`" in str(error)
    xr.testing.assert_allclose(second, call(out.with_name("fresh")))
    shutil.rmtree(out.with_name("fresh"))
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


GPT2, CITIES = tiny.REAL["real-gpt2"], [{"text": "Rome is in", "n": 1}, {"text": "Lima is in", "n": 2}]


def begun(name, tmp_path):
    """A copy of the plan of a call that the first release began."""
    return shutil.copytree(Path(__file__).parent / "format-1" / f"begun-{name}.zarr", tmp_path / "begun")


@pytest.mark.parametrize("name", ["extract", "generate"])
def test_format_1_resumes(name, tmp_path):
    call = {
        "extract": lambda out: sb.extract(GPT2, CITIES, layers=[1], all_tokens=False, out=out).resid,
        "generate": lambda out: sb.generate(GPT2, CITIES, max_new_tokens=2, stop=".", out=out).token_logprob,
    }[name]
    out = begun(name, tmp_path)
    np.testing.assert_allclose(call(out), call(tmp_path / "fresh"), atol=1e-4)
    assert not sb.verify(out)


def swap(donors):
    values = np.arange(3 * 768, dtype=np.float32).reshape(3, 1, 1, 768) % 7
    coords = {"trial": [5, 6, 7], "layer": [9], "position": ["text[-1]"]}
    return sb.Replace(xr.Dataset({"resid": ((*coords, "hidden"), values)}, coords), donors)


@pytest.mark.parametrize(
    ("name", "edit", "other"),
    [("sweep", sb.Steer(0.5, [1, 2]), sb.Steer(1, [1, 2])), ("swap", swap([7, 5]), swap([7, 6]))],
)
def test_a_format_1_sweep_resumes_with_todays_summary(name, edit, other, tmp_path):
    """The first release's errors had no intervals. Its null edit showed no noise, so no floor is known."""
    options = {"model": GPT2, "layers": [9], "positions": ["text[-1]"], "readout": [" Italy", " Peru"]}
    out = begun(name, tmp_path)
    with pytest.raises(sb.StreambankError, match="different (vectors|donors)"):
        sb.sweep(CITIES, other, out=out, **options)
    found, fresh = (sb.sweep(CITIES, edit, out=each, **options) for each in (out, None))
    for summary in (found, sb.metrics(found)):
        for variable in ("n", "logit_diff_change", "logit_diff_change_low"):
            np.testing.assert_allclose(summary[variable], fresh[variable], atol=1e-2, equal_nan=False)
    np.testing.assert_allclose(found.logits, fresh.logits, atol=1e-4)
    floors = [variable for variable in found if variable.endswith("_floor")]
    assert floors and all(found[variable].isnull().all() for variable in floors) and not sb.verify(out)
