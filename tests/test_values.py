import math
import random

import pytest

from streambank.values import cell_value, is_missing, leading_number


def test_gaps_are_told_from_classes():
    assert all(map(is_missing, ["", "  ", "NA", "n/a", "NaN", "NULL", "#N/A", "<NA>"]))
    assert not any(map(is_missing, ["None", "no", "0", "nation"]))


def test_whole_cells():
    cells = {" 12": 12, "1.50": 1.5, "1e3": 1000.0, "TRUE": True, "None": None, "007": "007", "1,250": "1,250"}
    assert [repr(cell_value(text)) for text in cells] == [repr(value) for value in cells.values()]


@pytest.mark.parametrize(
    ("text", "number"),
    [("1,250", 1250), (" 3.5%", 3.5), (".5", 0.5), ("−7.", -7), ("80, I think", 80), ("2e3", 2000), ("5 eggs", 5)],
)
def test_the_number_that_text_starts_with(text, number):
    assert leading_number(text) == number


def test_an_unclear_or_absent_number_is_nan():
    texts = ["1,25", "0,250", "1.250,5", "1.2.3", "1234,567", "about 5", "", "-", "1e999"]
    assert [text for text in texts if not math.isnan(leading_number(text))] == []


def test_formatted_numbers_are_read_back():
    draw = random.Random(0)
    for _ in range(300):
        number = round(draw.uniform(-1, 1) * 10 ** draw.randint(0, 9), 2)
        assert leading_number(format(number, draw.choice([",.2f", ".2f"])) + draw.choice(["", "%", ". So"])) == number
