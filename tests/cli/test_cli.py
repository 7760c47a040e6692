import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import tiny
import yaml
from commands import invoke

import streambank as sb
from streambank.studies.outputs import Outputs
from streambank.workers.executors.placement import Placement


@pytest.fixture
def call(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(tiny.make_rows(60)).to_csv("rows.csv", index=False)

    def run(*arguments, code=0):
        capsys.readouterr()
        assert invoke(*arguments) == code, capsys.readouterr().err
        out, err = capsys.readouterr()
        return err if code == 2 else json.loads(out) if "--json" in arguments else out

    return run


def test_the_main_job(call, model, tmp_path, monkeypatch):
    prompt = [
        "-m",
        model,
        "-d",
        "rows.csv",
        "-t",
        tiny.TEMPLATE.replace("\n", "\\n"),
        "-p",
        "PANL,end=CC",
        "-p",
        "answer[-1]",
    ]
    with monkeypatch.context() as patch:
        patch.setattr("streambank.workers.engine.runner.runner_for", None)
        shown = call("tokens", *prompt, "--json")["tokens"]
        assert [(t["text"], t["spans"]) for t in shown if set(t["positions"]) & {"PANL", "end"}] == [
            ("\n", ["PANL"]),
            (":", ["CC"]),
        ]
        assert call("extract", *prompt, "-o", "acts", "--dry-run", "--json")["trials"] == 60
    assert not (tmp_path / "acts").exists()
    assert call("extract", *prompt, "-o", "acts", "--layers", "0-1,-1", "--json")["layers"] == [0, 1, 3]
    assert "tokens" in call("info", "acts") and call("status", "acts", "--json")[0]["finished"]
    scores = call("probe", "acts", "--target", "size", "--layers", "-1", "--plot", "p.png", "--csv", "p.csv", "--json")
    assert [row["score"] for row in scores] == pytest.approx(
        sb.probe(sb.open("acts").sel(layer=3), "size").score.values[0]
    )
    assert (tmp_path / "p.png").stat().st_size and len(pd.read_csv("p.csv")) == 3
    assert "auroc" in call(
        "probe", "acts", "--target", "size", "--target", "label", "--covariate", "n_tokens", "-p", "PANL"
    )
    assert "Write 0-1" in call("probe", "acts", "--target", "size", "--layers", "3,1-0", code=2)
    assert "label 'end'" in call("tokens", *prompt, "-p", "end=PANL", code=2)
    shutil.rmtree("acts/resid/c/0")
    assert "resid/c/0" in call("verify", "acts", code=1) and "repaired" in call("verify", "acts", "--repair")
    assert call("verify", "acts") == "No damage.\n"


def test_conversations_titles_and_stores_as_data(call, model, tmp_path):
    chat = [{"from": "human", "value": "Is it red?"}, {"from": "gpt", "value": "blue"}]
    table = pd.DataFrame({"chat": [json.dumps(chat)], "colour": ["red"]})
    (tmp_path / "chats.csv").write_text("My chats\n" + table.to_csv(index=False))
    prompt = ["-m", model, "-d", "chats.csv", "--messages", "chat", "--inside", "colour=user"]
    prompt += ["--chat", "continue_final_message=False"]
    shown = call("tokens", *prompt, "-p", "colour,assistant#-1+1,user#-2", "--json")
    assert [token["text"] for token in shown["tokens"] if token["positions"]] == [" red", "<end>"]
    assert shown["why"] == {"user#-2": "there is no 'user#-2'"}
    call("extract", *prompt, "-o", "chats", "--layers", "0")
    assert call("tokens", "-m", model, "-d", "chats", "-p", "colour,assistant#-1+1,user#-2", "--json") == shown


@pytest.mark.parametrize(
    "arguments",
    [
        "info nowhere",
        "probe nowhere --target x",
        "run nothing.yaml",
        "status nowhere",
        "extract -m x -d no.csv -o o",
        "submit rows.csv",
    ],
)
def test_a_mistake_gets_one_line(call, arguments):
    assert call(*arguments.split(), code=2).count("\n") == 1


def test_a_study_file(call, model, tmp_path, monkeypatch):
    read = {"trials": "test", "layers": [1], "readout": tiny.CHOICES}
    study = {
        **{
            "model": model,
            "data": "rows.csv",
            "out": "out",
            "template": tiny.TEMPLATE,
            "extract": {"positions": ["PANL", "CC"]},
        },
        "selections": {
            "high": {"where": {"label": 1, "size": {"min": 2}}, "top": "size", "n": 5},
            "low": {"bottom": "size", "n": 5},
            "test": {"exclude": ["high", "low"], "n": 8, "seed": 3},
        },
        "probes": {"size": {"target": "size", "covariates": ["label"], "layers": [3]}},
        "sweeps": {
            "steer": read | {"steer": {"high": "high", "low": "low", "strength": [1, 2]}},
            "means": read | {"replace": {"means": "high"}},
            "swap": read | {"replace": {"donors": {"pool": "low"}}, "positions": ["FCC"]},
            "restore": read | {"restore": {"span": "answer", "calibration": "low"}},
            "cut": read | {"knockout": {"query": "CC", "key": "answer"}},
        },
    }

    def run(*flags, code=0, **changes):
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(study | changes, sort_keys=False))
        return call("run", "study.yaml", *flags, code=code)

    assert "probes.size.fold: unknown key" in run(probes={"size": {"target": "size", "fold": 3}}, code=2)
    assert "no layer 9" in run(sweeps={"late": study["sweeps"]["cut"] | {"layers": [9]}}, code=2)
    assert "`layers` is empty" in run(probes={"size": {"target": "size", "layers": []}}, code=2)
    assert "`bos` differs" in run(bos=True, extract={"bos": False}, code=2)
    assert "workers is 0" in run("--workers", "0", code=2)
    early_starts = []
    monkeypatch.setattr(Placement, "start_early", lambda placement: early_starts.append(placement))
    assert run("--dry-run", "--json")["sweep-steer"]["passes"] == 32 and not (tmp_path / "out").exists()
    made = run("--json")
    assert len(list(tmp_path.glob("out/*.png"))) == 6
    data, found = sb.open(made["activations"]), sb.open(made["sweep-means"])
    high = data.sel(trial=data.label == 1).sortby("size").isel(trial=slice(-5, None))
    expected = sb.sweep(
        data.sel(trial=found.trial), sb.Replace(sb.mean_activations(high)), layers=[1], readout=tiny.CHOICES
    )
    assert float(abs(found.logits - expected.logits).max()) < 1e-4 and not found.overlap.any()
    monkeypatch.setattr("streambank.workers.engine.runner.runner_for", None)
    monkeypatch.setattr(sb, "plot", lambda _: None)  # drawing would take most of the time
    monkeypatch.setattr(Outputs, "figure", lambda *_: None)
    assert run("--json") == made
    assert len(early_starts) == 1  # neither for the dry run, nor for the finished study


def test_light_imports_clean_logs_and_a_collector_that_runs_again(store):
    code = f"""
import contextlib, gc, io, sys, streambank.cli.commands
assert not {{"xarray", "numpy"}} & set(sys.modules)
usual = gc.get_threshold()
sys.argv = ["streambank", "probe", {str(store)!r}, "--target", "size", "--layers", "0"]
with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()) as result:
    streambank.cli.main()
assert "PANL" in result.getvalue() and "cells" not in result.getvalue()
assert not {{"torch", "ray", "transformers"}} & set(sys.modules)
assert gc.isenabled() and gc.get_threshold() == usual
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert not done.stdout and done.stderr.startswith(b"probe: 5 of 5 cells") and b"\r" not in done.stderr
