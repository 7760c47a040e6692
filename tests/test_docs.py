"""Runs the manual's code, page after page in one folder, and the examples."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from commands import invoke

from benchmarks import gpu

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("study-out"))
    monkeypatch.chdir(tmp_path)
    names, ran = {}, 0
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for language, code in BLOCK.findall(page.read_text()):
            ran += 1
            if language == "python":
                exec(compile(code, page.name, "exec"), names)
            for line in code.replace("\\\n", " ").splitlines() if language == "sh" else ():
                if line.startswith("streambank "):
                    assert invoke(*shlex.split(line, comments=True)[1:]) == 0, line
            if page.name == "README.md" and language == "python":
                check_the_readmes_finding(names)
    assert ran > 15 and (tmp_path / "probe.png").exists()


def check_the_readmes_finding(names):
    ds, capitals = names["ds"], names["capitals"]
    assert not set(ds.answer.values[capitals]) & set(ds.answer.values[~capitals])
    assert float(names["probe"].score(ds.sel(trial=~capitals))) == pytest.approx(0.996, abs=0.005)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_patching_map_has_the_published_values():
    """Values from the saved output of TransformerLens's main demo (MIT), which patches each block's input."""
    found = example("ioi")["patching_map"]()
    assert found.values[:4, 10] == pytest.approx([1, 0.9981, 0.9981, 0.9967], abs=0.01)
    assert abs(found.values[:, :10]).max() < 0.01 and found.values[11, 16] > 0.8


def test_the_gpu_benchmark_works_at_a_tiny_size(capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("logging.Logger.addFilter", lambda *_: None)
    monkeypatch.setattr(gpu, "SHAPES", {"Gemma 3 27B": gpu.SHAPES["Gemma 3 27B"]})
    gpu.main()
    assert "### Knockout" in capsys.readouterr().out


def example(name):
    return runpy.run_path(str(ROOT / f"examples/{name}.py"))


def test_removing_a_direction_costs_less_on_other_text():
    effect, cost = example("remove_direction")["removal"]()
    assert effect.logit_diff_change[-1] < -1 and 0 < cost.kl_change[-1] < effect.kl_change[-1] / 10


def test_causal_tracing_finds_the_subject_early_and_the_last_token_late():
    found = example("causal_tracing")["tracing"](repeats=2).logit_diff_recovery.values
    assert found[7, 1:5].max() > 10 > found[3, -1] and found[11, -1] == pytest.approx(100, abs=0.1)


def test_a_trace_is_probed():
    assert example("probe_trace")["scores"](questions=6).score.max() > 0.3


def test_path_patching_finds_the_published_name_movers_and_what_they_read():
    """The heads are those of Wang et al., 2023."""
    circuit = example("ioi_circuit")
    pairs = circuit["prompts"](10)
    movers = circuit["strongest"](circuit["paths"](*pairs, "tokens[-1]", layers=[9, 10, 11]), 3)
    assert set(movers) == {(9, 9), (9, 6), (10, 0)}
    reading = circuit["paths"](*pairs, "tokens[-1]", {"queries": movers}, layers=[7, 8])
    assert set(circuit["strongest"](reading, 3)) <= {(7, 3), (7, 9), (8, 6), (8, 10)}
