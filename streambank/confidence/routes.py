"""The routes of attention that the study knocks out. X→Y is X attending to Y; Q is the question, and A the answer."""

from typing import Any, NamedTuple


class Route(NamedTuple):
    query: str | list[str]
    key: str | list[str]
    spare: Any = None  # a query and a key whose edges stay


# Where a space follows the colon, both ask for the rating, and either could relay to the other.
_CC = ["CC", "tokens[-1]"]
_ASKED = ["question", "answer"]
WINDOWED = {
    "CC→PANL": Route(_CC, "PANL"),
    "CC→Q+A": Route(_CC, _ASKED),
    "CC→PANL+1": Route(_CC, "PANL+1"),
    "PANL→last A": Route("PANL", "last answer"),
    "PANL→A": Route("PANL", "answer"),
}
CACHE, CACHE_CONTROL = "all→PANL", "all→PANL+1"
AT_CC, AFTER_PANL = "CC→Q+A", "all but PANL→Q+A"
JUDGED = [CACHE, CACHE_CONTROL, AT_CC, AFTER_PANL]  # those that the claim of retrieval rests on
THROUGHOUT = {
    CACHE: Route("later", "PANL"),
    CACHE_CONTROL: Route("later", "PANL+1"),
    AT_CC: WINDOWED[AT_CC],
    AFTER_PANL: Route("later", _ASKED, ("PANL", _ASKED)),
    "CC→Q": Route(_CC, "question"),
    "CC→A": Route(_CC, "answer"),
    "CC→PANL": WINDOWED["CC→PANL"],
    "CC→PANL+1": WINDOWED["CC→PANL+1"],
    "all→last A": Route("later", "last answer"),
    "all but PANL→last A": Route("later", "last answer", ("PANL", "last answer")),
    "all→A": Route("later", "answer"),
    "all but PANL→A": Route("later", "answer", ("PANL", "answer")),
    "all→PANL+last A": Route("later", ["last answer", "PANL"]),
    "all→PANL+A": Route("later", ["answer", "PANL"]),
}


def file_name(label: str) -> str:
    return label.replace("→", "-to-").replace("+", "-plus-").replace(" ", "-")
