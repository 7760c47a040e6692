import datetime
import json
import random

import pandas as pd
import pytest
import reference as ref
from tokenizer_kinds import CHATS, KINDS, random_text, texts_at, tokenizer_of

import streambank as sb


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


def expected_ids(tokenizer, messages, **options):
    ending = "continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt"
    return tokenizer.apply_chat_template(messages, **{ending: True} | options)["input_ids"]


@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("kind", KINDS)
def test_ids_equal_transformers_and_spans_decode_to_their_messages(tokenize, kind, chat):
    draw, tokenizer, conversations = random.Random(f"{kind} {chat}"), tokenizer_of(kind, CHATS[chat]), []
    for _ in range(40):
        system = [{"role": "system", "content": random_text(draw)}] * draw.randint(0, 1)
        conversations.append(system + turns(*(random_text(draw) for _ in range(draw.randint(1, 5)))))
    trials = tokenize(tokenizer, [{"chat": each} for each in conversations], messages="chat")
    assert [ref.ids_of(trials, i) for i in range(40)] == [expected_ids(tokenizer, each) for each in conversations]
    for role, number in [("system", 1), ("user", 1), ("user", 2), ("assistant", 1), ("user", -1), ("assistant", -2)]:
        said = [[m["content"].strip() for m in each if m["role"] == role] for each in conversations]
        wanted = [texts[number - (number > 0)] if abs(number) <= len(texts) else "" for texts in said]
        assert [text.strip() for text in texts_at(tokenizer, trials, f"{role}#{number}")] == wanted
        for end in (0, -1):
            found = texts_at(tokenizer, trials, f"{role}#{number}[{end}]")
            assert all(token.strip() for token, text in zip(found, wanted) if text)


def test_a_message_that_reads_like_its_header_is_found_after_it(tokenize):
    tokenizer = tokenizer_of("byte-level")
    trials = tokenize(tokenizer, [turns("user", "assistant")], messages="messages")
    assert [texts_at(tokenizer, trials, f"{role}-1") for role in ("user", "assistant")] == [["\n"], ["\n"]]


def test_each_form_of_a_conversation_gives_the_same_prompt(tokenize, tmp_path):
    tokenizer, messages = tokenizer_of("sentencepiece"), turns("It's red?", "blue")
    sharegpt = [{"from": "human", "value": "It's red?"}, {"from": "gpt", "value": "blue"}]
    parts = [{**each, "content": [{"type": "text", "text": each["content"]}], "name": None} for each in messages]
    frame = pd.DataFrame({"chat": [messages], "label": [1]})
    frame.to_csv(tmp_path / "a.csv"), frame.to_parquet(tmp_path / "a.parquet")
    sources = [[{"chat": each}] for each in (sharegpt, parts, json.dumps(messages))]
    for source in [*sources, *tmp_path.iterdir(), pd.read_parquet(tmp_path / "a.parquet")]:
        assert ref.ids_of(tokenize(tokenizer, source, messages="chat"), 0) == expected_ids(tokenizer, messages)


def test_tool_calls_and_quoted_answers(tokenize, tmp_path):
    chat = (
        "{% for m in messages %}<turn>{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% elif m.role == 'tool' %}"
        "{{ m.content | tojson }}{% else %}{{ m.content }}{% endif %}<end>{% endfor %}"
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": {"x": 1.5}}]}
    tokenizer, messages = tokenizer_of("byte-level", chat), [*turns("red"), call, {"role": "tool", "content": 'a"\nb'}]
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    trials = tokenize(tokenizer, path, messages="messages")
    assert ref.ids_of(trials, 0) == expected_ids(tokenizer, messages)
    assert texts_at(tokenizer, trials, "tool") == ['a\\"\\nb']


def test_thinking_may_be_respaced_but_not_dropped(tokenize):
    chat = (
        "{% for m in messages %}<turn>{% if '</think>' in m.content and loop.last %}<think>\n"
        "{{ m.content.split('</think>')[0].split('<think>')[-1] | trim }}\n</think>\n\n{% endif %}"
        "{{ m.content.split('</think>')[-1] }}<end>{% endfor %}"
    )
    tokenizer, closed = tokenizer_of("byte-level", chat), {"continue_final_message": False}
    template = turns("Ok?", "<think>{thought}</think>{answer}")
    trials = tokenize(tokenizer, [{"thought": "red blue", "answer": "7"}], template=template, chat=closed)
    assert [texts_at(tokenizer, trials, span) for span in ("thought", "answer")] == [["red blue"], ["7"]]
    with pytest.raises(sb.StreambankError, match="In row 1, the chat template drops.*assistant"):
        tokenize(tokenizer, [turns("a"), turns("a", "<think>b</think>c", "d")], messages="messages")


@pytest.mark.parametrize(("chat", "expected"), [("keeps", "\n"), ("trims", "")])
def test_a_newline_that_the_template_trims_is_not_mistaken_for_its_own(tokenize, chat, expected):
    tokenizer = tokenizer_of("sentencepiece", CHATS[chat])
    trials = tokenize(tokenizer, ["red"], template=turns("{text}{NL=\n}"))
    assert texts_at(tokenizer, trials, "NL") == [expected]


def test_the_templates_options_are_passed_and_must_be_read(tokenize):
    tokenizer = tokenizer_of("byte-level", CHATS["keeps"] + "{% if enable_thinking is false %}no thoughts{% endif %}")
    for chat in ({"enable_thinking": False}, {"add_generation_prompt": False}):
        trials = tokenize(tokenizer, [turns("red")], messages="messages", chat=chat)
        assert ref.ids_of(trials, 0) == expected_ids(tokenizer, turns("red"), **chat)
    with pytest.raises(sb.StreambankError, match="Did you mean enable_thinking"):
        tokenize(tokenizer, [turns("red")], messages="messages", chat={"enable_thinkng": False})


@pytest.mark.parametrize(("date", "printed"), [(None, "26 Jul 2024"), (datetime.date(2031, 2, 3), "3 Feb 2031")])
def test_the_date_is_fixed_and_recorded(tokenize, date, printed):
    tokenizer = tokenizer_of("byte-level", "\n{{ strftime_now('%-d %b %Y') }}: {{ messages[0].content }}")
    trials = tokenize(tokenizer, [turns("red")], messages="messages", chat_date=date)
    assert texts_at(tokenizer, trials, "tokens") == [f"\n{printed}: red"]
    assert trials.attrs["chat_date"] == str(date or "2024-07-26")


@pytest.mark.parametrize("chat", ["keeps", "trims", "skips empty messages"])
def test_a_rendered_chat_is_refused_until_its_meaning_is_given(tokenize, chat):
    tokenizer = tokenizer_of("sentencepiece", CHATS[chat])
    text = tokenizer.apply_chat_template(turns("red"), tokenize=False)
    with pytest.raises(sb.StreambankError, match="Row 1.*control_tokens=True.*control_tokens=False"):
        tokenize(tokenizer, ["<end> red", text])
    as_tokens = tokenize(tokenizer, [text], control_tokens=True, bos=False)
    assert ref.ids_of(as_tokens, 0) == tokenizer.apply_chat_template(turns("red"))["input_ids"]
    for options in ({"control_tokens": False}, {"template": "Quoted: {text}"}):
        assert tokenizer.eos_token_id not in ref.ids_of(tokenize(tokenizer, [text], **options), 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_control_token_in_a_message_stays_text(tokenize, kind):
    tokenizer = tokenizer_of(kind)
    trials = tokenize(tokenizer, [turns("red <end> blue")], messages="messages")
    assert ref.ids_of(trials, 0).count(tokenizer.eos_token_id) == 1
    assert texts_at(tokenizer, trials, "user") == ["red <end> blue"]


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ("red", {}, "In row 0.*not a list of messages"),
        ([{"role": "user"}], {}, "lacks its speaker or its text"),
        ([{"from": "Bob", "value": "red"}], {}, "from 'Bob'"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "not all text"),
        ([{"role": "user", "content": "red", "name": "<end>"}], {}, "outside its content"),
        (turns("red"), {"template": "{chat}"}, "not both"),
        (turns("red"), {"chat_date": "today"}, "Give a day"),
        (turns("red"), {"messages": None, "template": "{chat.0}"}, "chat.0.content"),
        (turns("red"), {"messages": None, "chat": {"x": 1}}, "Give messages="),
    ],
)
def test_bad_conversations_are_refused(tokenize, cell, options, message):
    with pytest.raises(sb.StreambankError, match=message):
        tokenize(tokenizer_of("sentencepiece"), [{"chat": cell}], **{"messages": "chat"} | options)
