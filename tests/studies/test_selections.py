import numpy as np
import pytest
import xarray as xr

import streambank as sb
from streambank.studies.config_files import Strict, read_yaml, validated
from streambank.studies.selections import Selection

LABELS = {
    "said": np.array(["no", "yes", "NA", "no"], object),
    "truth": np.array(["true", "false", "true", "1"], object),
    "right": [True, False, False, True],
    "score": [1, 0, np.nan, 2.5],
}


@pytest.fixture
def read(tmp_path):
    def call(text):
        (tmp_path / "a.yaml").write_text(text)
        return read_yaml(tmp_path / "a.yaml")

    return call


def select(where):
    return Selection(where=where).rows("some", xr.Dataset({k: ("trial", v) for k, v in LABELS.items()}), {}).tolist()


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("said: no", [0, 3]),
        ("said: [yes, NA]", [1, 2]),
        ("said: {not: no}", [1]),
        ("truth: true", [0, 2]),
        ("truth: 1", [3]),
        ("right: no", [1, 2]),
        ("right: 1", [0, 3]),
        ("score: null", [2]),
        ("score: {not: 0, max: 2}", [0]),
    ],
)
def test_values_are_read_as_their_columns_type(read, where, rows):
    assert select(read(where)) == rows


@pytest.mark.parametrize("where", ["said: [no, Yes]", "said: {not: false}", "score: {not: 7}", "right: {not: maybe}"])
def test_a_value_that_the_column_never_has_is_an_error(read, where):
    with pytest.raises(sb.StreambankError, match="never has the value"):
        select(read(where))


def test_yes_and_no_are_text_except_as_switches(read):
    class Section(Strict):
        readout: list[str]
        all_tokens: bool
        chat: dict

    found = validated(Section, read("readout: [No, yes, off]\nall_tokens: no\nchat: {thinking: off, a: 'no'}"), "")
    assert dict(found) == {"readout": ["No", "yes", "off"], "all_tokens": False, "chat": {"thinking": False, "a": "no"}}
