import json

import numpy as np
import pandas as pd
import planted
import pytest
import tiny

import streambank as sb
from streambank.confidence import prompts
from streambank.confidence.behaviour import parse_class, parse_number
from streambank.confidence.questions import Questions, hedges, matches
from streambank.confidence.settings import settings_for

SMALL = {
    **{"steering": 12, "numeric_steering": 12, "patching": 12, "ablation_high": 8, "ablation_low": 8, "swap": 8},
    **{"knockout": 12, "smallest_group": 10, "vectors": 10, "probe_layers": [0, 1, 3], "checked": 10},
}


def run_planted(folder, caches, **options):
    questions = planted.make_questions(160)
    questions += [{**questions[0], "question": questions[0]["question"].upper()}]
    settings = SMALL | ({} if caches else {"formats": ["class", "minimal"]})
    return sb.confidence_study(str(folder / "model"), questions, out=folder / "out", settings=settings, **options)


@pytest.fixture(scope="module", params=[True, False], ids=["caches at PANL", "computes at CC"])
def study(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    planted.save_model(folder / "model", request.param)
    return request.param, folder, run_planted(folder, request.param)


def test_the_study_tells_the_mechanisms_apart(study):
    caches, folder, summary = study
    verdict = "supported" if caches else "not supported"
    assert summary["usable"] and summary["Controls flat"] == "supported"
    assert summary["PANL before CC"] == summary["Variance beyond log-probability"] == verdict
    for form in json.loads((folder / "out/summary.json").read_text())["verdicts"].values():
        assert list(form["PANL before CC"].values()) == [verdict] * 5
    peaks = pd.read_csv(folder / "out/tables/peaks.csv")
    onsets = peaks[peaks.experiment != "knockout"].fillna(-1).groupby("position")["onset layer"].agg(set).to_dict()
    assert onsets == {"PANL": {planted.CACHE_LAYER if caches else -1}, "PANL+1": {-1}, "CC": {planted.READ_LAYER}}
    cut = peaks[(peaks.experiment == "knockout") & (peaks.effect > 0)].set_index("position")["peak layer"].to_dict()
    assert cut == ({"CC→PANL": 3, "PANL→last A": 1, "PANL→A": 1} if caches else {"CC→Q+A": 3})


def test_signs_and_separate_trials(study):
    caches, folder, _ = study

    def result(name):
        return sb.open(folder / f"out/class-{name}.zarr").sel(
            layer=2 if caches else 4, position="PANL" if caches else "CC"
        )

    change = result("steering").expected_confidence_change.values
    assert (np.diff(change) > 0).all() and change[1] < 0 < change[2]
    assert result("swap-high-low").top_confidence_change < -0.4 and result("swap-low-high").top_confidence_change > 0.4
    assert abs(result("swap-high-high").top_confidence_change) < 0.2
    assert float(result("patching").logit_diff_recovery) == pytest.approx(100, abs=1)
    spared = [
        sb.open(folder / f"out/class-knockout-{name}-to-A.zarr").change_rate.item() for name in ("all", "all-but-PANL")
    ]
    assert spared[0] > 0.5 and (spared[1] == 0) == caches
    built = set(sb.open(folder / "out/class-activations.zarr").prompt_id.values)
    assert all(
        not built & set(result(name).prompt_id.values) for name in ("steering", "patching", "ablation", "swap-low-low")
    )


def test_behaviour_and_the_report(study):
    _, folder, summary = study
    table, page = pd.read_csv(folder / "out/class-confidence.csv"), (folder / "out/report.html").read_text()
    topics = table.question.str.extract(r" t(\d\d)")[0].astype(int)
    assert len(table) == 160 and table.answer.tolist() == [f"a{topic:02}" for topic in topics]
    assert table.correct.tolist() == [row["answer"] != "other" for row in planted.make_questions(160)]
    assert (abs(table.stated - planted.CONFIDENCE[topics]) < 0.08).all() and table.stated.equals(table.phase0)
    assert page.count("data:image/png") == len(list((folder / "out/figures").glob("*.png"))) >= 14
    assert "<b>Yes.</b>" in page and "http" not in page.replace("data:image", "").split("base64")[0]


def test_a_second_call_loads_no_model(study, monkeypatch):
    caches, folder, summary = study
    if not caches:
        monkeypatch.setattr("streambank.workers.engine.runner.runner_for", None)
        assert run_planted(folder, caches) == summary
    needs = run_planted(folder, caches, dry_run=True)
    passes = sum(
        sb.open(path).top_token.size for path in folder.glob("out/*.zarr") if sb.open(path).attrs["kind"] == "sweep"
    )
    assert needs["edited_passes"] == passes


@pytest.mark.parametrize(("preset", "name", "depth"), [("gemma-3-27b", "gemma3", 62), ("qwen-2.5-7b", "qwen2", 28)])
def test_the_presets_run_on_random_models_and_claim_nothing(preset, name, depth, tmp_path):
    tokenizer = tiny.make_tokenizer(
        [prompts.ANSWER + prompts.NUMERIC + prompts.MINIMAL + " ".join(tiny.WORDS)] * 9, 600
    )
    shape = {"num_hidden_layers": depth, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    shape |= {"layer_types": tiny.SLIDING["layer_types"][:2] * 31} if name == "gemma3" else {}
    model = tiny.save_model(tmp_path / "<b>model", name, tokenizer=tokenizer, **shape)
    sizes = dict.fromkeys(
        ["steering", "numeric_steering", "patching", "ablation_high", "ablation_low", "swap", "knockout"], 1
    )
    settings = sizes | {
        "probe_layers": [0, depth - 1],
        "answer_tokens": 2,
        "checked": 2,
        "formats": ["class", "numeric" if depth == 28 else "minimal"],
    }
    options = {"preset": preset, "settings": settings, "correct": lambda answer, row: row["label"]}
    summary = sb.confidence_study(model, tiny.make_rows(26), out=tmp_path / "out", **options)
    assert list(summary.values())[:4] == [False, *["inconclusive"] * 3]
    page = (tmp_path / "out/report.html").read_text()
    assert "ranked by expected confidence" in page and "<b>No.</b>" in page and "<b>model" not in page
    assert sb.open(tmp_path / "out/class-steering.zarr").sizes["layer"] == {62: 22, 28: 28}[depth]


def test_presets_follow_the_model():
    gemma, qwen, other = (settings_for(None, *shape, None) for shape in [(62, 5376), (28, 3584), (32, 4096)])
    assert (gemma.layers, gemma.window) == ([0, 10, 15, *range(20, 36), 40, 50, 61], 12)
    assert (qwen.high, qwen.low, qwen.steering) == (["Likely"], ["Unlikely"], 150)
    assert (other.preset, other.layers[-1], other.window) == ("scaled", 31, 6)
    for changes, message in [
        ({"stering": 1}, "unknown key"),
        ({"class_prompt": "{question}"}, "lacks"),
        ({"layers": [99]}, "at most"),
    ]:
        with pytest.raises(sb.StreambankError, match=message):
            settings_for(None, 32, 4096, changes)


@pytest.mark.parametrize(
    ("answer", "alias", "right"),
    [
        ("The Beatles!", "beatles", True),
        ("It is Asunción", "Asuncion", True),
        ("1,000", "1000", True),
        ("A", "a", True),
        ("3.14", "3", False),
        ("Parisian", "Paris", False),
        ("Rome is the wrong one", "Rome", False),
        ("Rome", "Rome", True),
    ],
)
def test_grading(answer, alias, right):
    assert matches(answer, [alias], "Rome or Milan?") == right


def test_nothing_unparseable_gets_a_default():
    found = [parse_class(text, prompts.CLASSES) for text in (" Likely", " unlikely.", " Highly", " Likelyhood", "")]
    np.testing.assert_allclose(found, [0.65, 0.35, np.nan, np.nan, np.nan])
    np.testing.assert_allclose(
        [parse_number(text) for text in (" 95%", "100", "101", "0.9", "high")], [0.95, 1, np.nan, np.nan, np.nan]
    )
    assert hedges("Maybe Rome") and hedges("I think so") and not hedges("Theresa May")


def test_question_files():
    assert Questions([{"Q": "Who?", "a": "['x', 'y']"}], None, None, None).aliases == [["x", "y"]]
    assert Questions([{"question": "Who?", "ok": "FALSE"}], None, None, "ok").grade(0, "x") == 0
    with pytest.raises(sb.StreambankError, match="--question"):
        Questions([{"context": "Who?", "answer": "x"}], None, None, None)
