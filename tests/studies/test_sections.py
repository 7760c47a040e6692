"""A study file's edits of the residual stream, and its measures, give what the Python calls give."""

import json

import numpy as np
import pytest
import tiny
import xarray as xr
import yaml
from commands import invoke

import streambank as sb
from streambank.studies.outputs import Outputs

ROWS = [
    row | {"talk": [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]}
    for row in tiny.make_rows(24)
]
KEEP = {"positions": {"asked": "user#1[-1]", "said": "assistant#-1[-1]"}, "layers": [0, 1, 2]}
READ = {"layers": [1], "readout": tiny.CHOICES}
SIDES = {"high": "odd", "low": "even"}
SAMPLING = {"generate": 3, "temperature": 1.5, "top_p": 0.9, "samples": 2, "seed": 7}
SWEEPS = {
    "steer": {"steer": SIDES | {"scale": 0.2, "shuffles": 2, "seed": 3, "strength": [2, -1]}},
    "project": {"project": SIDES, "correct": " high", "whole": True, "groups": "size"},
    "means": {"replace": {"means": "even", "along": SIDES}},
    "swap": {"replace": {"donors": {"pool": "even", "spans": ["user#1"], "bins": 1, "seed": 4}}},
    "restore": {"restore": {"span": "user#1", "calibration": "even", "min_trials": 2}},
    "trace": {"restore": {"span": "user#1", "noise": 0.3, "seed": 5}},
    "knockout": {"knockout": {"query": "later", "key": "user#1", "window": 2}},
    "freeze": {
        "freeze": None,
        "edits": [
            {"replace": {"value": 0}, "layers": 0, "positions": "user#1"},
            {"steer": {"file": "vector.safetensors"}, "layers": [0, 2], "during_generation": True},
        ],
        **SAMPLING,
    },
    "noise": {
        "noise": {"sd": 0.5, "seed": 6},
        "measure": {
            "kl": {"kl": None},
            "loss": {"loss": {"span": "assistant#1"}},
            "late": {"activation": {"layer": 2, "position": "said", **SIDES}},
            "probed": {"activation": {"layer": 2, "position": "said", "probe": "length"}},
        },
    },
}


def in_python(data, vector):
    """The edit and the other arguments of each of `SWEEPS`."""
    odd, even, few = data.sel(trial=data.label == 1), data.sel(trial=data.label == 0), data.isel(trial=slice(4))
    vectors, probe = sb.steering_vectors(odd, even), sb.fit_probe(data, "size", layer=2, position="said")
    held = [sb.Replace(0).at(0, "user#1"), sb.Steer(vector).at([0, 2], during_generation=True)]
    measure = {"kl": sb.KL(), "loss": sb.Loss("assistant#1")}
    measure |= {"late": sb.Activation(2, "said", vectors), "probed": sb.Activation(along=probe)}
    return {
        "steer": (sb.Steer(sb.steering_vectors(odd, even, scale=0.2, shuffles=2, seed=3), [2, -1]), {}),
        "project": (sb.Project(vectors), {"correct": " high", "whole": True, "groups": "size"}),
        "means": (sb.Replace(sb.mean_activations(even), along=vectors), {}),
        "swap": (sb.Replace(even, sb.match_donors(few, even, spans=["user#1"], bins=1, seed=4)), {}),
        "restore": (sb.Restore("user#1", even, 2), {}),
        "trace": (sb.Restore("user#1", noise=sb.Noise(0.3, 5)), {}),
        "knockout": (sb.Knockout("later", "user#1", 2), {}),
        "freeze": (sb.Freeze(), {"edits": held, **SAMPLING}),
        "noise": (sb.Noise(0.5, 6), {"measure": measure}),
    }


def test_a_study_equals_the_python_calls(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sb, "plot", lambda _: None)  # drawing would take most of the time
    monkeypatch.setattr(Outputs, "figure", lambda *_: None)
    vector = xr.DataArray(np.linspace(-1, 1, 32, dtype=np.float32), dims="hidden")
    sb.save_vectors(vector, tmp_path / "vector.safetensors")
    (tmp_path / "rows.json").write_text(json.dumps([row | {"row": i} for i, row in enumerate(ROWS)]))
    study = {"model": model, "data": "rows.json", "messages": "talk", "out": "out"}
    study |= {
        "extract": KEEP | {"edits": [{"project": {"file": "vector.safetensors"}, "layers": [0]}]},
        "selections": {
            "odd": {"where": {"label": 1}},
            "even": {"where": {"label": 0}},
            "few": {"where": {"row": {"below": 4}}},
        },
        "probes": {"length": {"target": "size", "layers": [2], "positions": ["said"]}},
        "sweeps": {name: READ | {"trials": "few"} | section for name, section in SWEEPS.items()},
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    assert invoke("run", tmp_path / "study.yaml") == 0

    held = [sb.Project(vector).at([0])]
    data = sb.extract(model, tmp_path / "rows.json", messages="talk", edits=held, out=tmp_path / "acts", **KEEP)
    np.testing.assert_array_equal(sb.open(tmp_path / "out/activations.zarr").resid, data.resid)
    assert data.resid.sel(layer=0).values @ vector.values == pytest.approx(0, abs=1e-4)
    for name, (edit, more) in in_python(data, vector).items():
        expected = sb.sweep(data.isel(trial=slice(4)), edit, **READ, **more)
        found = sb.open(tmp_path / f"out/sweep-{name}.zarr")
        assert set(found.data_vars) == set(expected.data_vars), name
        for key in expected.data_vars:
            xr.testing.assert_allclose(found[key].variable, expected[key].variable, atol=1e-5)
