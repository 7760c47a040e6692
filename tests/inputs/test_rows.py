import json

import numpy as np
import pandas as pd
import pytest

import streambank as sb
from streambank.inputs import rows as reading
from streambank.inputs.labels import labels_of

ROWS = [
    {"question": 'Who, "really"; or not?', "answer": "NA", "score": "0.5"},
    {"question": "Café?\nWhy", "answer": "007", "score": "1"},
    {"question": "Plain", "answer": "1.50", "score": ""},
    {"question": "Last", "answer": "None", "score": "2.25"},
]
FRAME = pd.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False)
FORMS = {
    "plain.csv": CSV,
    "semicolons.csv": FRAME.to_csv(index=False, sep=";"),
    "tabs.csv": FRAME.to_csv(index=False, sep="\t"),
    "tabs.TSV": FRAME.to_csv(index=False, sep="\t"),
    "declared.csv": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "empty-rows.csv": "\n,,\n" + CSV.replace("Plain", "\n,,\nPlain") + "\n\n",
    "header-case.csv": CSV.replace("question,answer", " Question ,ANSWER"),
    "spaced.csv": "".join(
        ", ".join('"' + v.replace('"', '""') + '"' for v in row) + "\n" for row in [FRAME, *FRAME.values]
    ),
    "indexed.csv": FRAME.to_csv(),
    "array.json": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"Version": 1, "Data": ROWS}),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, ROWS)),
}


@pytest.mark.parametrize("name", [*FORMS, "table.parquet"])
def test_each_form_of_a_file_gives_the_same_text(tmp_path, name):
    FRAME.to_parquet(tmp_path / name) if name not in FORMS else (tmp_path / name).write_bytes(FORMS[name].encode())
    rows = sb.read_rows(tmp_path / name)
    assert [rows.text(column) for column in FRAME] == [FRAME[column].tolist() for column in FRAME]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("title.csv", "My questions\n" + CSV, "title"),
        ("padded-title.csv", "My questions,,\n" + CSV, "title"),
        ("two-columns.csv", "My questions,\na,b\n1,2\n", "title"),
        ("ragged.csv", "a,b\n1,2\n3,4,5\n", "Line 3"),
        ("quote.csv", 'a,b\n1,"two\n3,4\n', "quote"),
        ("twice.csv", "a,a\n1,2\n", "repeats a"),
        ("empty.csv", "", "no rows"),
        ("broken.jsonl", '{"a": 1}\n{"a": \n', "line 3"),
        ("schema.json", '{"features": {}}', "not one list of rows"),
        ("sheet.xls", "", "endings"),
        ("sheet.xlsx", "text", "Excel"),
        ("plain.csv.gz", CSV, "what its ending says"),
        ("bad.parquet", "text", "Parquet"),
        ("latin.csv", "a\ncafé\n".encode("latin-1"), "--encoding"),
    ],
)
def test_an_unclear_file_gets_a_message_that_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(sb.StreambankError, match=message):
        sb.read_rows(tmp_path / name)


def test_a_file_without_a_header_or_quoting(tmp_path):
    (path := tmp_path / "rows.csv").write_text("\"Go\" is what?\t['a', 'b']\nWho, then?\t['c']\n")
    with pytest.raises(sb.StreambankError, match="--columns"):
        sb.read_rows(path).text("question")
    assert sb.read_rows(path, columns=["question", "answer"]).text("question") == ['"Go" is what?', "Who, then?"]


def test_nested_fields_list_items_and_json_numbers(tmp_path, model):
    (path := tmp_path / "rows.jsonl").write_text('{"Answer": {"Value": 1.50, "aliases": ["x", "y"]}}\n')
    data = sb.tokenize(model, path, template="{answer.value} {answer.aliases.1}")
    assert data.prompt_id.item() == sb.tokenize(model, ["1.50 y"]).prompt_id.item()
    with pytest.raises(sb.StreambankError, match="is a list"):
        sb.tokenize(model, path, template="{answer.aliases}")


def test_labels_are_numbers_only_where_nothing_is_lost(tmp_path):
    (path := tmp_path / "rows.csv").write_text(
        "a,n,flag,zip,layer,big\n1.50,1,TRUE,007,3,9007199254740993\n2,NA,false,8,4,\n"
    )
    labels = labels_of(sb.read_rows(path), in_prompt={"a"})
    np.testing.assert_array_equal(labels.pop("n"), [1, np.nan])
    expected = {
        "a": ["1.50", "2"],
        "flag": [True, False],
        "zip": ["007", "8"],
        "input_layer": [3, 4],
        "big": ["9007199254740993", ""],
    }
    assert {name: values.tolist() for name, values in labels.items()} == expected


def test_hugging_face_datasets_as_objects_and_by_name(monkeypatch):
    import datasets

    dataset, asked = datasets.Dataset.from_list([{"question": "Why?", "answer": {"value": "NA"}}]), []
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, split: asked.append((*args, split)) or dataset)
    for source in (dataset, "owner/name:small:test", "trivia_qa"):
        assert sb.read_rows(source).text("answer.value") == ["NA"]
    assert asked == [("owner/name", "small", "test"), ("mandarjoshi/trivia_qa", "rc.nocontext", "validation")]


def test_limits_are_refused(model):
    with pytest.raises(sb.StreambankError, match="2,000,000 rows"):
        sb.read_rows(["a"] * (reading.MAX_ROWS + 1))
    with pytest.raises(sb.StreambankError, match="1,000,000"):
        sb.tokenize(model, ["a" * 1_000_001])
