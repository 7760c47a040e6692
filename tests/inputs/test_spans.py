import logging
import random

import numpy as np
import pytest
import reference as ref
import xarray as xr
from tokenizer_kinds import KINDS, random_text, texts_at, tokenizer_of

import streambank as sb
from streambank.inputs.positions import Layout
from streambank.inputs.prompts import Prompts, token_rows


@pytest.mark.parametrize("template", ["{a}<turn>{b}<end>{c}", "Q: {a}\n{b} <turn> {c}"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_spans_ends_hold_its_visible_text(tokenize, kind, template):
    draw, tokenizer = random.Random(kind), tokenizer_of(kind)
    rows = [{key: random_text(draw) for key in "abc"} for _ in range(150)]
    trials = tokenize(tokenizer, rows, template=template)
    assert [ref.ids_of(trials, i) for i in range(150)] == [tokenizer(template.format(**row)).input_ids for row in rows]
    for key in "abc":
        wanted = [row[key].strip() for row in rows]
        assert [text.strip() for text in texts_at(tokenizer, trials, key)] == wanted
        for end in (0, -1):
            tokens = texts_at(tokenizer, trials, f"{key}[{end}]")
            # A byte-level token may be a space and the first byte of a character.
            assert all(token.strip() for token, text in zip(tokens, wanted) if text)


@pytest.mark.parametrize("kind", KINDS)
def test_a_space_that_ends_the_column_before_loses_nothing(tokenize, kind):
    tokenizer, rows = tokenizer_of(kind), [{"pre": pre, "subject": "red blue"} for pre in ("It is ", "", " ", "a  ")]
    trials = tokenize(tokenizer, rows, template="{pre}{subject} is")
    assert [text.strip() for text in texts_at(tokenizer, trials, "subject")] == ["red blue"] * 4


def test_a_span_inside_another(tokenize):
    tokenizer, prompts = tokenizer_of("sentencepiece"), ["red is 7", "bored or red", "7"]
    rows = [{"prompt": prompt, "subject": subject} for prompt, subject in zip(prompts, ["red", "red", ""])]
    trials = tokenize(tokenizer, rows, template="red: {prompt}", inside={"subject": "prompt"})
    assert texts_at(tokenizer, trials, "subject") == [" red", " red", ""]
    assert texts_at(tokenizer, trials, "subject-1") == [":", "r", ""]
    assert [text.strip() for text in texts_at(tokenizer, trials, "prompt")] == prompts


def test_an_inner_span_that_is_repeated_or_absent(tokenize):
    tokenizer = tokenizer_of("sentencepiece")
    rows = [{"messages": [{"role": "user", "content": "1 red 2 red"}], "subject": "red", "other": "blue"}]
    trials = tokenize(tokenizer, rows, messages="messages", inside={"subject#1": "user", "subject#-1": "user#-1"})
    assert [texts_at(tokenizer, trials, each) for each in ("subject#1-1", "subject#-1-1")] == [["1"], ["2"]]
    refused = {"occurs 2 times": {"subject": "user"}, "is not in": {"other": "user"}, "no span": {"other": "x"}}
    for message, inside in refused.items():
        with pytest.raises(sb.StreambankError, match=f"In row 0.*{message}"):
            tokenize(tokenizer, rows, messages="messages", inside=inside)


def test_slices_are_pythons():
    draw = random.Random(0)
    starts = np.array([draw.randint(0, 5) for _ in range(20)])
    stops = starts + [draw.randint(0, 6) for _ in range(20)]
    layout = Layout(stops + 2, {"a": (starts, stops)})
    for _ in range(100):
        first, last = draw.choices([None, *range(-7, 8)], k=2)
        found = layout.ranges(f"a[{first}:{last}]".replace("None", ""))
        assert [range(*each) for each in zip(*found)] == [range(*each)[first:last] for each in zip(starts, stops)]


def test_a_slice_of_positions_is_each_of_its_tokens(tokenize):
    trials = tokenize(tokenizer_of("sentencepiece"), ["red blue stone"], positions=["tokens[-2:]", "text[:1]"])
    assert trials.position.values.tolist() == ["tokens[-2]", "tokens[-1]", "text[0]"]
    assert trials.token_index.values.tolist() == [[2, 3, 1]]


def test_lacking_positions_are_explained(tokenize, caplog, monkeypatch):
    tokenizer, rows = tokenizer_of("sentencepiece"), [{"a": "7", "b": "7"}, {"a": "re", "b": "d"}, {"a": "", "b": "7"}]
    monkeypatch.setattr(logging.getLogger("streambank"), "handlers", [caplog.handler])
    tokenize(tokenizer, rows, template="Say {a}{b}", positions=["a[0]", "b[0]"])
    assert "'a[0]': 'a' is empty in 1 (first in row 2); two spans share the token in 1 (first in row 1)" in caplog.text
    for position, why in {"b[1]": "too few tokens in 3", "tokens[-1]+1": "outside the prompt in 3"}.items():
        with pytest.raises(sb.StreambankError, match=why):
            tokenize(tokenizer, rows, template="Say {a}{b}", positions=[position])


def test_trials_whose_spans_differ_can_be_joined(tokenize):
    tokenizer, rows = tokenizer_of("sentencepiece"), [{"a": "red", "b": "blue"}]
    parts = [tokenize(tokenizer, rows, template=each) for each in ("{b} {a}", "{a} or {b}{END=.}")]
    prompts = Prompts.of(parts[0]).join(Prompts.of(parts[1]))
    both = xr.concat(parts, "trial", join="outer")
    assert [ids.tolist() for ids in token_rows(both)] == [ref.ids_of(part, 0) for part in parts]
    for name, expected in {"a": [" red", " red"], "b": [" blue", " blue"], "END": ["", "."]}.items():
        assert texts_at(tokenizer, both, name) == expected
        np.testing.assert_array_equal(prompts.layout.ranges(name), Layout.of(both).ranges(name))
    assert prompts.take([1]).ids.tolist() == [parts[1].prompt_id.item()]
