import random

import numpy as np
import pytest
import reference as ref
import tiny
from tiny import REAL
from transformers import AutoTokenizer

import streambank as sb
from streambank.inputs.positions import LACKING, Layout


def text_at(model, data, expression, row=0):
    start, stop = Layout.of(data).ranges(expression)
    return AutoTokenizer.from_pretrained(model).decode(ref.ids_of(data, row)[start[row] : stop[row]])


def test_a_token_belongs_to_every_span_that_its_characters_overlap():
    model = REAL["real-gpt2"]
    data = sb.tokenize(model, [{"a": "Paris"}], template="It is {a}{PANL=\n}{{x}} **Sure**{CC=:}")
    assert ref.ids_of(data, 0) == AutoTokenizer.from_pretrained(model)("It is Paris\n{x} **Sure**:").input_ids
    expected = {"a": " Paris", "a-1": " is", "PANL": "\n", "PANL+1": "{", "tokens[1]": " is", "a[1]": "", "CC+1": ""}
    assert {name: text_at(model, data, name) for name in expected} == expected
    assert text_at(model, data, "CC").endswith(":")


@pytest.mark.parametrize("name", ["llama", "real-gpt2"])
def test_spans_cover_their_text_for_random_rows(models, name):
    draw, pieces = random.Random(0), [*tiny.WORDS, " ", "  ", "é", "日本", "🙂", "{x}", "\n", ".", "007"]
    rows = [{key: "".join(draw.choices(pieces, k=draw.randint(1, 5))) for key in "ab"} for _ in range(150)]
    data, tokenizer = (
        sb.tokenize(models(name), rows, template="Q: {a} and {b}!", bos=False).load(),
        AutoTokenizer.from_pretrained(models(name)),
    )
    for i, row in enumerate(rows):
        ids = ref.ids_of(data, i)
        assert ids == tokenizer(f"Q: {row['a']} and {row['b']}!", add_special_tokens=False).input_ids
        before = tokenizer.decode(ids[: ref.span_of(data, i, "b")[0]])
        assert row["b"].strip() in tokenizer.decode([ids[t] for t in ref.span_of(data, i, "b")])
        assert len(before) <= len(f"Q: {row['a']} and {row['b']}") - len(row["b"].lstrip())


def test_a_shared_token_or_an_empty_span_is_a_lacking_position(model, tmp_path):
    rows = [{"a": "red ", "b": "7"}, {"a": "re", "b": "d"}, {"a": "", "b": "7"}]
    data = sb.extract(model, rows, template="Say {a}{b}", positions=["a[0]", "b[-1]"], out=tmp_path)
    assert (data.token_index.values == LACKING).tolist() == [[False, False], [True, True], [True, False]]
    assert (data.resid.isnull().all(["layer", "hidden"]) == (data.token_index == LACKING)).all()
    means = sb.mean_activations(data)
    assert int(means.n) == 1
    np.testing.assert_array_equal(means, data.resid[0])


@pytest.mark.parametrize(
    ("name", "template", "bos", "count"),
    [
        ("llama", "{text}", None, 1),
        ("llama", "<bos>{text}", None, 1),
        ("llama", "<bos>{text}", True, 1),
        ("llama", "{text}", False, 0),
        ("llama", [{"role": "user", "content": "{text}"}], True, 1),
        ("real-gpt2", "{text}", None, 0),
        ("real-gpt2", "{text}", True, 1),
    ],
)
def test_bos_follows_the_tokenizer_and_is_never_doubled(models, name, template, bos, count):
    ids = ref.ids_of(sb.tokenize(models(name), ["red"], template=template, bos=bos), 0)
    assert ids.count(AutoTokenizer.from_pretrained(models(name)).bos_token_id) == count


@pytest.mark.parametrize("name", ["llama", "real-smollm2"])
def test_chat_templates(models, name):
    model, row = models(name), {"question": " user red ", "answer": "blue"}
    messages = [{"role": "user", "content": "{question}"}, {"role": "assistant", "content": "It is {answer}{CC=:}"}]
    filled = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": "It is blue:"}]
    tokenizer = AutoTokenizer.from_pretrained(model)
    for count, option in [(1, "add_generation_prompt"), (2, "continue_final_message")]:
        data = sb.tokenize(model, [row], template=messages[:count])
        assert ref.ids_of(data, 0) == tokenizer.apply_chat_template(filled[:count], **{option: True})["input_ids"]
    assert [text_at(model, data, span).strip() for span in ("question", "answer", "CC")] == ["user red", "blue", ":"]


@pytest.mark.parametrize(("name", "control"), [("llama", "<end>"), ("real-smollm2", "<|im_end|>")])
def test_row_text_is_never_a_control_token_or_a_template(models, name, control):
    tokenizer, template = AutoTokenizer.from_pretrained(models(name)), [{"role": "user", "content": "{text}"}]
    text = f"red {control} {{text}}"
    data = sb.tokenize(models(name), [text, "red"], template=template)
    token = tokenizer.convert_tokens_to_ids(control)
    assert ref.ids_of(data, 0).count(token) == ref.ids_of(data, 1).count(token) > 0
    assert text_at(models(name), data, "text") == text


def test_a_repeated_column_has_numbered_spans(model):
    data = sb.tokenize(model, [{"a": "red"}], template="Say {a} or {a}", positions=["a#1[0]", "a#2[0]"])
    assert data.token_index.values[0, 0] < data.token_index.values[0, 1]
    with pytest.raises(sb.StreambankError, match="a#1, a#2"):
        sb.tokenize(model, [{"a": "red"}], template="Say {a} or {a}", positions=["a[0]"])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{A={{x}}}", "{x}"),
        ("{{{text}}}", "{red}"),
        ("{{{A=x}}}", "{x}"),
        ("{A=a=b}", "a=b"),
        ("{{ {A=x} }} {text}", "{ x } red"),
    ],
)
def test_braces(model, template, expected):
    assert text_at(model, sb.tokenize(model, ["red"], template=template, bos=False), "tokens") == expected
