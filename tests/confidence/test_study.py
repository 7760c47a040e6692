"""The whole study, on models whose mechanism is planted."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import planted
import pytest
import tiny
from commands import invoke

import streambank as sb
from streambank.confidence import prompts, routes
from streambank.confidence.claims import AUTOMATIC, CLAIMS, CONTROLS, ORDER, RETRIEVED, VARIANCE

QUESTIONS = planted.make_questions(180)
SMALL = {
    **{"layers": [0, 1, 3, 5], "probe_layers": [0, 1], "strengths": [5], "pilot": 20, "checked": 10, "vectors": 15},
    **{"steering": 12, "numeric_steering": 12, "patching": 12, "ablation_high": 6, "ablation_low": 6, "swap": 10},
    **{"knockout": 16, "smallest_group": 10, "answer_tokens": 2},
}
JUDGED_ONLY = {"experiments": ["interventions", "probes", "knockouts"], "routes": routes.JUDGED}
ANNOUNCED = {"name": "minimal", "prompt": "Be ready to rate this.\n\n" + prompts.MINIMAL}
# By name: the model, and the settings.
STUDIES = {
    "caches": ({"cached": 1}, {"formats": ["class"], "routes": [*routes.JUDGED, "all→A", "all but PANL→A"]}),
    "just in time": ({"cached": 0}, {"formats": ["numeric"], **JUDGED_ONLY, "mean_embedding": "prompt"}),
    "both": ({"cached": 0.5, "relays": True}, {"formats": [ANNOUNCED], **JUDGED_ONLY}),
    "chat": ({"cached": 1, "colon_knows": True}, {"formats": ["examples", "yes-no"], "experiments": ["interventions"]}),
}


class Run:
    def __init__(self, folder, name):
        self.out, self.settings = folder / "out", SMALL | STUDIES[name][1]
        self.model = planted.save_model(folder / "<b>model", **STUDIES[name][0])
        self.summary = self.run(draws=name == "caches")
        self.verdicts = json.loads((self.out / "summary.json").read_text())["verdicts"][self.summary["format"]]

    def run(self, draws=False, **options):
        """Drawing every figure takes as long as the rest, so only one study does."""
        again = [{**QUESTIONS[0], "question": QUESTIONS[0]["question"].upper()}]
        with pytest.MonkeyPatch.context() as patch:
            if not draws:
                patch.setattr("streambank.confidence.report.figures", lambda *_: [])
            return sb.confidence_study(self.model, QUESTIONS + again, out=self.out, settings=self.settings, **options)

    def store(self, name):
        return sb.open(self.out / f"stores/{self.summary['format']}-{name}.zarr")

    def table(self, name):
        return pd.read_csv(self.out / f"tables/{name}.csv")


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    return cache(lambda name: Run(tmp_path_factory.mktemp("study"), name))


def onsets(study):
    peaks = study.table("peaks").query("experiment != 'knockout'")
    return peaks.fillna({"onset layer": -1}).groupby("position")["onset layer"].agg(set).to_dict()


def test_a_model_that_caches_supports_every_claim(studies):
    study = studies("caches")
    assert study.summary["usable"] and [study.summary[claim] for claim in CLAIMS] == ["supported"] * 5
    assert {verdict for parts in study.verdicts.values() for verdict in parts.values()} == {"supported"}
    assert onsets(study) == {"PANL": {planted.CACHE_LAYER}, "PANL+1": {-1}, "CC": {planted.READ_LAYER}}
    cut = study.table("peaks").query("experiment == 'knockout' and effect > 0").set_index("position")["peak layer"]
    assert cut.to_dict() == {"CC→PANL": 3, "PANL→last A": 1, "PANL→A": 1}
    closed = study.table("knockouts").set_index("route")["gap closed"]
    assert closed[closed.abs() > 0.01].to_dict() == pytest.approx({"all→PANL": 1, "all→A": 1}, abs=0.01)
    flow = study.table("flow").query("shift > 0.1").groupby("position").layer.agg(list).to_dict()
    assert flow == {"last answer": [0], "PANL": [1], "CC": [3, 5]}


def test_a_model_that_computes_at_cc_does_not(studies):
    study = studies("just in time")
    assert [study.summary[claim] for claim in (ORDER, VARIANCE, RETRIEVED, AUTOMATIC)] == ["not supported"] * 4
    assert set(study.verdicts[ORDER].values()) == set(study.verdicts[RETRIEVED].values()) == {"not supported"}
    assert study.summary[CONTROLS] == "supported"
    assert onsets(study) == {"PANL": {-1}, "PANL+1": {-1}, "CC": {planted.READ_LAYER}}


def test_a_model_that_does_both_fails_only_retrieval(studies):
    """Its colon computes, and hands on to the space that is CC; a knockout of the space alone would miss that."""
    study = studies("both")
    assert [study.summary[claim] for claim in (ORDER, CONTROLS, RETRIEVED)] == [
        "supported",
        "supported",
        "not supported",
    ]
    assert study.verdicts[RETRIEVED]["PANL is read"] == "supported"
    closed = study.table("knockouts").set_index("route")["gap closed"]
    assert closed[[routes.CACHE, routes.AT_CC]].tolist() == pytest.approx([0.5, 0.5], abs=0.08)


def test_a_prompt_that_announces_the_rating_cannot_show_that_caching_is_automatic(studies):
    study = studies("both")
    assert study.verdicts[ORDER]["swap"] == "supported" and study.summary[AUTOMATIC] == "inconclusive"


def test_the_control_site_catches_what_the_question_alone_tells(studies):
    """This prompt does not open with the word that blinds the colon, which so knows all that PANL does."""
    parts = studies("both").verdicts[VARIANCE]
    assert parts["probes"] == "supported" and "supported" not in (parts["beyond the answer colon"], parts["overall"])


def test_the_pilot_finds_the_models_own_format(studies):
    study = studies("chat")
    assert study.table("pilot").set_index("prompt").kept.str[:3].to_dict() == {"examples": "no:", "yes-no": "yes"}
    assert (study.summary["format"], study.summary[ORDER], study.summary[AUTOMATIC]) == ("yes-no", *["supported"] * 2)
    assert onsets(study)["PANL"] == {planted.CACHE_LAYER} and not list(study.out.glob("stores/examples-*"))
    piloted, asked = (set(study.table(f"{prefix}yes-no-confidence").row) for prefix in ("pilot-", ""))
    assert (len(piloted), len(asked), piloted & asked) == (20, 160, set())


def test_signs_and_separate_trials(studies):
    study = studies("caches")

    def at_panl(name):
        return study.store(name).sel(layer=planted.CACHE_LAYER, position="PANL")

    down, up = at_panl("steering").expected_confidence_change.values
    assert down < 0 < up and abs(at_panl("swap-high-to-high").top_confidence_change) < 0.2
    assert (
        at_panl("swap-high-to-low").top_confidence_change
        < -0.4
        < 0.4
        < at_panl("swap-low-to-high").top_confidence_change
    )
    assert float(at_panl("patching").logit_diff_recovery) == pytest.approx(100, abs=1)
    built = set(study.store("activations").prompt_id.values)
    for name in ("steering", "shuffles", "patching", "ablation", "swap-low-to-low", "direction-low-to-high"):
        assert not built & set(study.store(name).prompt_id.values)


def test_a_swap_along_the_direction_reaches_the_probe_at_cc(studies):
    table = studies("caches").table("class-direction").set_index(["condition", "position", "layer"]).sort_index()
    whole, along = (table.loc[what, "PANL", planted.CACHE_LAYER] for what in ("whole", "direction"))
    assert whole.probe_at_CC == pytest.approx(whole.expected_confidence, abs=0.05)
    assert 0.5 * whole.probe_at_CC < along.probe_at_CC < 1.1 * whole.probe_at_CC
    assert table.loc["direction", "PANL+1"].probe_at_CC.abs().max() < 1e-3


def test_the_distribution_check_obeys_the_geometry_of_a_step(studies):
    """A step of 15% of the norm turns a vector by at most asin(0.15), and changes its length by at most 15%."""
    table = studies("caches").table("class-distribution").query("position == 'PANL' and layer == 1").set_index("edit")
    steered = table.loc[["steering up", "steering down"]]
    assert (
        steered.cosine.between(np.cos(np.arcsin(0.152)), 0.995).all()
        and table.cosine["swap"] < table.cosine["ablation"]
    )
    assert steered["norm ratio"].mean() == pytest.approx(np.hypot(1, 0.15), abs=0.005)


@pytest.mark.parametrize("name", ["caches", "just in time"])
def test_the_ratings_are_the_planted_ones(studies, name):
    study = studies(name)
    table = study.table(f"{study.summary['format']}-confidence")
    topics = table.question.str.extract(r" t(\d\d)")[0].astype(int)
    assert table.answer.tolist() == [f"a{topic:02}" for topic in topics]
    assert table.correct.tolist() == [QUESTIONS[row]["answer"] != "other" for row in table.row]
    assert (abs(table.stated - planted.CONFIDENCE[topics]) < 0.08).all()
    assert study.table("counts").iloc[0].tolist() == ["duplicate questions removed", 1]


def test_the_report_and_the_folder(studies, capsys):
    study = studies("caches")
    page = (study.out / "report.html").read_text()
    assert {path.name for path in study.out.iterdir()} == {"report.html", "summary.json", "figures", "tables", "stores"}
    assert page.count("data:image/png") == len(list(study.out.glob("figures/*.png"))) >= 14
    assert page.index("retrieved from PANL, and not") < page.index("<img") < page.index("<table")
    assert "<b>model" not in page and "confident in phase 0" in page and "://" not in page
    assert study.table("calibration").set_index("phase")["paper's ECE, AUROC"].dropna().index.tolist() == [0]
    assert invoke("status", study.out) == 0
    assert capsys.readouterr().out.count("finished") == len(list(study.out.glob("stores/*")))


def test_a_second_call_loads_no_model_and_a_dry_run_bounds_the_work(studies, monkeypatch):
    study = studies("both")
    monkeypatch.setattr("streambank.workers.engine.runner.runner_for", None)
    assert study.run() == study.summary
    sweeps = [each for each in map(sb.open, study.out.glob("stores/*")) if each.attrs["kind"] == "sweep"]
    first_token = 12 * 4 * 2  # not run, as these answers are all one token
    assert study.run(dry_run=True)["edited_passes"] == sum(each.top_token.size for each in sweeps) + first_token


def test_an_unusable_model_stops_at_the_pilot(tmp_path, capsys):
    model = tiny.save_model(tmp_path / "model", "llama")
    pd.DataFrame(tiny.make_rows(30)).to_csv(tmp_path / "rows.csv", index=False)
    command = ["confidence", "-m", model, "-d", tmp_path / "rows.csv", "-o", tmp_path / "out", "--format", "yes-no"]
    assert invoke(*command) == 0
    printed, summary = capsys.readouterr().out, json.loads((tmp_path / "out/summary.json").read_text())
    assert not summary["usable"] and {summary[claim] for claim in CLAIMS} == {"inconclusive"}
    assert all(path.name.startswith("pilot-") for path in tmp_path.glob("out/stores/*"))
    said = sb.open(tmp_path / "out/stores/pilot-yes-no-confidence.zarr").completion.values
    assert "no usable confidence" in " ".join(printed.split())  # wherever its lines break
    assert any(repr(text) in summary["findings"][1] for text in said)


def test_studies_stand_side_by_side_with_one_of_the_first_release(studies, tmp_path, capsys):
    """The old files are those that release 0.1 wrote for the planted model that caches."""
    old = shutil.copytree(Path(__file__).parent / "study-0.1", tmp_path / "old")
    (old / "answers.zarr").mkdir()
    folders = [studies("caches").out, studies("just in time").out, old]
    assert invoke("compare", *folders, "-o", tmp_path / "all", "--json") == 0
    verdicts = pd.DataFrame(json.loads(capsys.readouterr().out)["verdicts"])
    assert verdicts[ORDER].tolist() == ["supported", "not supported", "supported"]
    assert verdicts[RETRIEVED].tolist() == ["supported", "not supported", "not judged"]
    swaps = pd.read_csv(tmp_path / "all/comparison-layers.csv").query("experiment == 'swap'")
    np.testing.assert_allclose(swaps["onset depth"], np.array([2, 4, np.nan, 4, 2, 4]) / planted.DEPTH)
    assert "<b>model" not in (tmp_path / "all/comparison.html").read_text()
    assert invoke("compare", tmp_path, "-o", tmp_path / "none") == 2
    with pytest.raises(sb.StreambankError, match="can still be read"):
        sb.confidence_study(studies("caches").model, QUESTIONS, out=old)
