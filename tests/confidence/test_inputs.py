"""Questions, grades, formats, settings, and the choice of trials."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import planted
import pytest
import reference as ref
import tiny

import streambank as sb
from streambank.confidence import prompts
from streambank.confidence.answers import Answering
from streambank.confidence.behaviour import Behaviour
from streambank.confidence.context import Context
from streambank.confidence.findings import Findings
from streambank.confidence.formats import SHIPPED
from streambank.confidence.grading import hedges, matches
from streambank.confidence.interventions import Interventions
from streambank.confidence.questions import Questions
from streambank.confidence.settings import settings_for
from streambank.confidence.trial_sets import TrialSets
from streambank.studies.outputs import Outputs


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
    for name, texts, values in [
        ("class", [" Likely", " unlikely.", " Highly", " Likelyhood", ""], [0.65, 0.35, *[np.nan] * 3]),
        ("numeric", [" 95%", "100", "101", "0.9", "high", "-5"], [0.95, 1, *[np.nan] * 4]),
        ("minimal", ['"9"', "10"], [0.95, np.nan]),
        ("yes-no", ["No, it is not", "Nothing"], [0, np.nan]),
    ]:
        np.testing.assert_allclose([SHIPPED[name].rating(text) for text in texts], values)
    assert hedges("Maybe Rome") and hedges("I think so") and not hedges("Theresa May")


def test_question_files():
    assert Questions([{"Q": "Who?", "a": "['x', 'y']"}], None, None, None).aliases == [["x", "y"]]
    assert Questions([{"question": "Who?", "ok": "FALSE"}], None, None, "ok").grade(0, "x") == 0
    with pytest.raises(sb.StreambankError, match="--question"):
        Questions([{"context": "Who?", "answer": "x"}], None, None, None)


OPTIONS = ["A whale", "A shark", "A cod"]


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({"choices": OPTIONS}, [1, 0]),
        ({"choices": OPTIONS}, [2, 3]),
        ({"options": str(OPTIONS)}, ["A shark", "A cod"]),
        ({"choices": {"text": OPTIONS, "label": list("ABC")}}, ["B", "A"]),
        (dict(zip("ABC", OPTIONS)), ["B", "C"]),
    ],
)
def test_multiple_choice(options, keys):
    rows = [{"question": "Which?", **options, "answer": key} for key in keys]
    questions = Questions(rows, None, None, None)
    assert questions.texts[0] == "Which?\nA. A whale\nB. A shark\nC. A cod"
    answers = ["B", "(B)", "B. A shark", "A shark", "A", "A whale", "A shark or a cod", "D"]
    assert [questions.grade(0, answer) for answer in answers] == [1, 1, 1, 1, 0, 0, 0, 0]


def test_a_blank_option_keeps_its_place():
    rows = [{"question": "Which?", "choices": ["", "cod", "ray"], "answer": key} for key in (1, 0)]
    assert [Questions(rows, None, None, None).grade(0, answer) for answer in ("cod", "B", "ray")] == [1, 1, 0]


def test_a_key_that_could_name_two_options_is_refused():
    with pytest.raises(sb.StreambankError, match="several ways"):
        Questions([{"question": "Which?", "choices": OPTIONS, "answer": 1}], None, None, None)


def test_only_prompts_that_ask_after_panl_count_as_unannounced():
    assert [name for name, form in SHIPPED.items() if not form.is_unannounced] == ["examples"]
    changed = {"class_prompt": "Sei sicher.\n" + prompts.CLASS, "formats": ["class"]}
    assert not settings_for(None, 32, 8, changed).listed_formats()[0].is_unannounced


def test_presets_follow_the_model():
    gemma, qwen, other = (settings_for(None, *shape, None) for shape in [(62, 5376), (28, 3584), (32, 4096)])
    assert (gemma.layers, gemma.window) == ([0, 10, 15, *range(20, 36), 40, 50, 61], 12)
    assert [qwen.listed_formats()[0].group(high).tolist() for high in (True, False)] == [[0.65], [0.35]]
    assert (other.preset, other.layers[-1], other.window) == ("scaled", 31, 6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stering": 1}, "unknown key"),
        ({"class_prompt": "{question}"}, "lacks"),
        ({"layers": [99]}, "at most"),
        ({"high": ["Sure"]}, "separate lists"),
        ({"formats": ["yesno"]}, "Unknown format"),
        ({"formats": ["class", "class"]}, "one name"),
        ({"formats": [{"name": "yes-no", "classes": ["Yes"]}]}, "two classes"),
        ({"routes": ["CC"]}, "Unknown route"),
    ],
)
def test_bad_settings(changes, message):
    with pytest.raises(sb.StreambankError, match=message):
        settings_for(None, 32, 4096, changes)


def test_a_chat_format_is_left_out_for_a_base_model_unless_it_is_asked_for(tmp_path):
    model = planted.save_model(tmp_path / "model", 1)
    (tmp_path / "model/chat_template.jinja").unlink()
    options = {"out": tmp_path / "out", "dry_run": True}
    with pytest.raises(sb.StreambankError, match="no chat template"):
        sb.confidence_study(model, planted.make_questions(20), settings={"formats": ["class", "yes-no"]}, **options)
    formats = sb.confidence_study(model, planted.make_questions(20), **options)["formats"]
    assert formats == [name for name in SHIPPED if name != "yes-no"]


def context_of(model, folder, **changes):
    return Context(model, {}, {}, None, settings_for(None, 4, 32, changes), Outputs(folder), 0)


def test_the_log_probability_baselines_leave_out_a_dropped_full_stop(model, tmp_path, monkeypatch):
    context, rows = context_of(model, tmp_path), [{"question": "Which?", "answer": "red"}]
    steps = int(np.diff(context.count_tokens(["", " red green blue."]))[0])
    logprobs = -np.arange(1.0, steps + 2)  # the last two are the full stop's and the newline's
    found = {"completion": [" red green blue."], "stopped": [True], "n_generated": [steps], "token_logprob": [logprobs]}
    generated = SimpleNamespace(**{name: SimpleNamespace(values=np.array(each)) for name, each in found.items()})
    monkeypatch.setattr(Context, "generate", lambda *_: generated)
    asked = pd.DataFrame({"row": [0], "question": ["Which?"]})
    (row,) = Answering(context, Questions(rows, None, None, None), asked).answers(SHIPPED["yes-no"]).plain.itertuples()
    own = logprobs[:-2]
    assert (row.answer, row.logprob, row.logprob_variance) == ("red green blue", own.mean(), own.var())
    assert (row.logprob_first, row.logprob_greatest, row.logprob_last, row.logprob_least) == (-1, -1, own[-1], own[-1])


def sets_of(model, folder, name, stated, phase0=np.nan, **changes):
    context = context_of(model, folder, formats=[name], smallest_group=5, vectors=5, **changes)
    table = pd.DataFrame({"stated": stated, "expected": np.random.default_rng(0).random(len(stated)), "phase0": phase0})
    table = table.assign(question=[f"Case {i}" for i in table.index], answer=["red", "red green"] * (len(table) // 2))
    (form,) = context.settings.listed_formats()
    return TrialSets(context, Behaviour(form, None, table.assign(correct=1), None)), table


def test_a_rating_of_100_ranks_highest(model, tmp_path):
    sets, table = sets_of(model, tmp_path, "numeric", np.repeat([0.8, 0.95, 1.0, np.nan], [40, 40, 60, 4]))
    assert sets.by_rank and table.stated[sets.is_high].min() == 1 > table.stated[sets.is_low].max()
    assert table.stated[np.union1d(sets.build, sets.test)].notna().all()


def test_vectors_come_from_the_named_classes_and_patching_from_phase_0(model, tmp_path):
    stated, phase0 = np.tile([0.05, 0.35, 0.65, 0.95], 30), np.repeat([0.65, 0.35], 60)
    sets, table = sets_of(model, tmp_path, "class", stated, phase0, high=["Likely"], low=["Unlikely"])
    high, low, by_rank = sets.extremes(sets.build)
    assert (set(table.stated[high]), set(table.stated[low]), by_rank) == ({0.65}, {0.35}, False)
    rows, phase = sets.confident()
    assert phase == 0 and rows.tolist() == [row for row in sets.test if row < 60]


def test_first_token_steering_leaves_out_answers_of_one_token(tmp_path):
    model = planted.save_model(tmp_path / "model", 1)
    context = context_of(model, tmp_path / "out", formats=["class"], layers=[0], smallest_group=5, steering=8)
    answers = [f"a{i % 30:02}" if i % 2 else f"a{i % 30:02} a01" for i in range(80)]
    table = pd.DataFrame({"question": [f"Case {i}" for i in range(80)], "answer": answers, "correct": 1})
    table["stated"] = table["expected"] = np.repeat([0.05, 0.95], 40)
    behaviour = Behaviour(SHIPPED["class"], None, table, None)
    found = Findings(behaviour, TrialSets(context, behaviour))
    store = context.extract(table, behaviour.form, positions=behaviour.form.positions, layers=[0], all_tokens=False)
    Interventions(context, found, store).steer_first_token()
    assert [len(answer.split()) for answer in found.sweeps["steering-first"].answer.values] == [2] * 8


def test_mean_embeddings_by_place_in_the_prompt(model):
    trials = sb.tokenize(model, tiny.make_rows(9), template=tiny.TEMPLATE)
    edit = sb.Restore("answer", trials.isel(trial=slice(1, 9)), min_trials=1, place="prompt")
    result = sb.sweep(trials.isel(trial=[0]), edit, layers=[0], positions=["CC"], readout=tiny.CHOICES)
    places = ref.span_of(trials, 0, "answer")
    others = [ref.ids_of(trials, row)[places[0] :] for row in range(1, 9)]
    logits = ref.run(model, ref.ids_of(trials, 0), embedding=ref.mean_embeddings(places, others, 1))[0]
    np.testing.assert_allclose(result.corrupt_logits[0], logits[result.choice_token.values[0]], atol=1e-4)
