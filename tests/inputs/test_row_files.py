import csv
import datetime
import json
import random

import openpyxl
import pyarrow
import pytest

import streambank as sb
from streambank.inputs import json_rows, row_files, rows

TABLE = "question,answer\nWhy?,1.50\nWho?,NA\n"
COLUMNS = {"question": ["Why?", "Who?"], "answer": ["1.50", "NA"]}


def write(path, text, codec=None):
    with pyarrow.output_stream(str(path), compression=codec) as stream:
        stream.write(text.encode())
    return path


@pytest.mark.parametrize(("ending", "codec"), [("gz", "gzip"), ("ZST", "zstd"), ("bz2", "bz2")])
def test_compressed_files(tmp_path, ending, codec):
    path = write(tmp_path / f"a.csv.{ending}", TABLE, codec)
    assert sb.read_rows(path).columns == COLUMNS
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(sb.StreambankError, match="is whole"):
        sb.read_rows(path)


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("title", ["Quiz\n", "Question\n", 'The "big quiz,\n\n', "By,Bob\n", "a\nb\nc\nd\ne, f, g\n\n"])
def test_the_header_is_found_below_a_title(tmp_path, title, separator):
    path = write(tmp_path / "a.csv", (title + TABLE).replace(",", separator))
    assert sb.read_rows(path, needs=["question"]).columns == COLUMNS


@pytest.mark.parametrize("text", ["word,count\ntext,5\ncat,6\n", "word\ncat\ntext\ndog\n"])
def test_a_value_is_not_taken_for_a_header(tmp_path, model, text):
    with pytest.raises(sb.StreambankError, match="no column 'text'"):
        sb.tokenize(model, write(tmp_path / "a.csv", text))


def test_a_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in [["Quiz"], [], ["code", "price", "ok", "day"], [7, 1.5, True, datetime.date(2020, 1, 2)], ["x", 1.234]]:
        book.active.append(row)
    for cell, form in {"A4": "000", "B4": "0.00", "B5": "0.00"}.items():
        book.active[cell].number_format = form
    notes = book.create_sheet("notes")
    book.save(path)
    expected = {"code": ["007", "x"], "price": ["1.50", "1.234"], "ok": ["TRUE", ""], "day": ["2020-01-02", ""]}
    assert sb.read_rows(path, needs=["price"]).columns == expected
    notes.append(["text"]), notes.append(["red"]), book.save(path)
    with pytest.raises(sb.StreambankError, match="--sheet"):
        sb.read_rows(path)
    assert sb.read_rows(path, sheet="notes").columns == {"text": ["red"]}


def test_tsv_files_keep_their_rows_with_quoting_or_without(tmp_path):
    draw, path = random.Random(0), tmp_path / "a.tsv"
    for is_quoted in [True, False] * 100:
        pieces = ['"{}', '{}"', 'a "{}" b', "{}", "{}", *(["{}\nb", '"{}"'] if is_quoted else [])]
        table = [["x", "y"], *([draw.choice(pieces).format("a") for _ in "xy"] for _ in range(draw.randint(1, 4)))]
        with path.open("w") as file:
            if is_quoted:
                csv.writer(file, delimiter="\t").writerows(table)
            else:
                file.writelines("\t".join(row) + "\n" for row in table)
        assert sb.read_rows(path).columns == {name: cells for name, *cells in zip(*table)}, path.read_text()
    with pytest.raises(sb.StreambankError, match="Lines 2 to 3"):
        sb.read_rows(write(path, 'text\n"Hello\nshe is 5"\n'))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_json_is_the_same_wherever_a_read_ends(tmp_path, monkeypatch, name):
    records = [{"text": "é🙂\\" * i, "list": [True, None, -12345, {"k": "v"}]} for i in range(9)]
    text = json.dumps(records, indent=1) if name == "a.json" else "\n".join(map(json.dumps, records))
    for chunk in range(1, 40):
        monkeypatch.setattr(json_rows, "_CHUNK", chunk)
        assert sb.read_rows(write(tmp_path / name, text)).columns == sb.read_rows(records).columns


@pytest.mark.parametrize(
    ("name", "start", "row"),
    [("a.csv", "a,b\n", "{0},{0}\n"), ("a.tsv", "a\tb\n", "{0}\t{0}\n"), ("a.json", "[", '{{"a": "{0}"}},')],
)
@pytest.mark.parametrize(("ending", "codec"), [("", None), (".gz", "gzip")])
def test_a_limit_reads_little_of_a_file_that_is_too_big(tmp_path, monkeypatch, name, start, row, ending, codec):
    monkeypatch.setattr(row_files, "MAX_FILE_BYTES", 1_500_000)
    path = write(tmp_path / (name + ending), start + row.format("x" * 50) * 30_000, codec)
    assert len(sb.read_rows(path, limit=5)) == 5
    with pytest.raises(sb.StreambankError, match="holds over"):
        sb.read_rows(path)


def test_too_many_cells_are_refused(monkeypatch):
    monkeypatch.setattr(rows, "MAX_CELLS", 100)
    with pytest.raises(sb.StreambankError, match="100 cells"):
        sb.read_rows({f"key{i}": i} for i in range(20))


def read_lines(folder, lines, **options):
    return sb.read_rows(write(folder / "a.csv", "\n".join(["question,answer,weight", *lines.split()])), **options)


@pytest.mark.parametrize(
    "lines", [",,kg a,b,1 c,d,2", "(text),[text],(0/1) a,b,1 c,d,0", ",m,kg a,3,1 c,4,2", ",,kg a,b,1 Total,,1"]
)
def test_a_row_of_units_is_refused(tmp_path, lines):
    with pytest.raises(sb.StreambankError, match="first row .* holds units"):
        read_lines(tmp_path, lines)


@pytest.mark.parametrize(
    "lines",
    [
        "a,b,1 c,d,2 e,f,4 Total,,7",
        "a,b,1 c,d,0 e,f,0 TOTAL:,,1",
        "a,b,true c,d,false e,f,true Average,,0.67",
        "a,b,1 c,d,2 e,f,4 ,,7",
        "a,5,0.1 c,6,0.2 e,7,NA Sum,18,0.3",
    ],
)
def test_a_row_of_totals_is_refused_with_a_remedy(tmp_path, lines):
    with pytest.raises(sb.StreambankError, match="last row .* holds totals.* limit=3"):
        read_lines(tmp_path, lines)
    assert read_lines(tmp_path, lines, limit=3).columns["question"] == ["a", "c", "e"]


@pytest.mark.parametrize(
    ("lines", "ends"),
    [
        ("a,,1 c,,2 e,f,3", []),  # a column that is often blank
        ("a,b,many c,d,2 e,f,3", []),
        ("(a),(b),many (c),(d),2 (e),(f),3", []),
        ("cat,0,1 dog,1,0 total,1,1", []),  # a word, whose labels are sums by chance
        ("cat,1,1 dog,3,3 mean,2,2", []),
        ("1,2,3 2,3,5 3,5,8", []),
        ("a,b,1 c,d,2 total,sum,5", []),
        ("a,,1 c,d,2 e,f,3", ["first"]),
        ("a,b,1 c,d,2 e,,3", ["last"]),
        ("a,b,1 c,d,2 Total,,9", ["last"]),
    ],
)
def test_rows_that_may_be_trials_are_read_and_odd_ones_pointed_out(tmp_path, caplog, lines, ends):
    assert len(read_lines(tmp_path, lines)) == 3
    assert [message.split()[1] for message in caplog.messages] == ends
