"""The choices of `readout=`: scored by their first tokens where that is sound, and whole where it is not."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streambank.errors import StreambankError, listing
from streambank.inputs.continuations import BROKEN, Continuations
from streambank.inputs.labels import fill_from_labels
from streambank.interventions.grid import as_list
from streambank.interventions.scope import Scope
from streambank.workers.jobs.cells import Trial
from streambank.workers.jobs.readouts import PreparedReadout, Read, Rows, last_token

if TYPE_CHECKING:
    from torch import Tensor

ReadoutLike = str | Sequence[str] | Mapping[str, str] | None
ValuesLike = Sequence[float] | Mapping[str, float] | np.ndarray | None
Coords = dict[str, np.ndarray | tuple[str | tuple[str, ...], np.ndarray]]
Tokens = tuple[int, ...]
LEAST_SHARE = 1e-7  # that longer choices leave to one that begins them: float32 can't tell less from none
_NUMBER = re.compile(r"[-+−]?\.?\d+(?:[.,]\d+)*")


@dataclass(eq=False)
class Choices(PreparedReadout):
    """Gives `logits` and `choice_prob`."""

    tokens: list[tuple[Tokens, ...]]  # by trial and choice
    is_whole: bool

    per_trial = ("tokens",)

    @property
    def scored(self) -> str:
        return "whole" if self.is_whole else "first token"

    def fed_tokens(self) -> np.ndarray:
        """For each trial, the most tokens that follow the prompt in a pass."""
        return np.array([max(map(len, own)) - 1 if self.is_whole else 0 for own in self.tokens])

    def reads(self, trial: Trial) -> Sequence[Read]:
        own = self.tokens[trial.number]
        if not self.is_whole:
            return [last_token(trial, np.array([choice[0] for choice in own]))]
        last = len(trial.tokens) - 1
        return [Read(last + depths, targets, fed) for fed, depths, targets in _tree(own).reads]

    def measure(self, rows: Rows) -> "Tensor":
        """The targets' logits, then the log of the sum over all tokens."""
        import torch

        return torch.cat([rows.values.gather(1, rows.targets), rows.top()[1]], 1)

    def reduce(self, trial: Trial, measured: np.ndarray) -> Mapping[str, np.ndarray]:
        logprobs = measured[..., :-1].astype(float) - measured[..., -1:]
        if not self.is_whole:
            return {"logits": measured[:, 0, :-1], "choice_prob": np.exp(logprobs[:, 0]).sum(1)}
        tree = _tree(self.tokens[trial.number])
        whole = np.where(tree.passes_through, logprobs, 0).sum(1)
        found = whole.copy()
        for choice, longer in tree.longer.items():  # "1" is scored as "1, and not 10"
            taken = np.exp(whole[:, longer] - whole[:, [choice]]).sum(1)
            found[:, choice] += np.log(np.maximum(1 - taken, LEAST_SHARE))
        return {"logits": found, "choice_prob": np.exp(found).sum(1)}


class _Tree(NamedTuple):
    """The beginnings of some choices. Each is one row to read, however many choices share it."""

    reads: list[tuple[Tokens, np.ndarray, np.ndarray]]  # tokens to feed; how many of them each row follows; its targets
    passes_through: np.ndarray  # (row, choice)
    longer: dict[int, list[int]]  # for a choice, the shortest others that it begins


@lru_cache(maxsize=1024)
def _tree(choices: tuple[Tokens, ...]) -> _Tree:
    def begins(start: Tokens, choice: Tokens) -> bool:
        return len(start) < len(choice) and choice[: len(start)] == start

    reads, passes_through, seen = [], [], set()
    for fed in [(), *sorted({choice[:-1] for choice in choices}, key=lambda each: (-len(each), each))]:
        if starts := [fed[:depth] for depth in range(len(fed) + 1) if fed[:depth] not in seen]:
            seen.update(starts)
            through = [[begins(start, choice) for choice in choices] for start in starts]
            targets = [[c[len(start)] if begins(start, c) else 0 for c in choices] for start in starts]
            reads.append((fed, np.array(list(map(len, starts))), np.array(targets)))
            passes_through += through
    longer = {}
    for i, choice in enumerate(choices):
        begun = [j for j, other in enumerate(choices) if begins(choice, other)]
        if begun:
            longer[i] = [j for j in begun if not any(begins(choices[k], choices[j]) for k in begun)]
    return _Tree(reads, np.array(passes_through), longer)


def prepare_choices(
    scope: Scope, readout: ReadoutLike, whole: bool, values: ValuesLike = None, correct: str | None = None
) -> tuple[Choices | None, Coords]:
    """The readout, and the coordinates that describe its choices."""
    if readout is None:
        if whole or values is not None or correct is not None:
            raise StreambankError("`values`, `correct` and `whole` are about choices. Give readout=[...] too.")
        return None, {}
    labels, trials = as_list(readout), scope.trials
    if not labels or not all(isinstance(label, str) for label in labels):
        raise StreambankError(
            "`readout` is a list of texts, such as [' yes', ' no'], or a mapping from labels to templates."
        )
    if isinstance(readout, Mapping):
        texts = list(zip(*(fill_from_labels(readout[label], trials) for label in labels)))
    else:
        texts = [tuple(labels)] * trials.sizes["trial"]
    continuations = Continuations(scope.tokenizer)
    tokens = continuations.tokenize(scope.prompts, texts, trials)
    distinct = {own: row for row, own in reversed(list(enumerate(tokens)))}
    for own, row in distinct.items():
        if same := [repr(text) for text, choice in zip(texts[row], own) if own.count(choice) > 1]:
            raise StreambankError(
                f"The choices {' and '.join(same[:3])} collide in trial {trials.trial.values[row]}: they are the same "
                "tokens. Reword one, or leave that trial out."
            )
    is_whole = whole or not all(_first_tokens_suffice(own, continuations) for own in distinct)
    scored = {own: [continuations.text(choice if is_whole else choice[:1]) for choice in own] for own in distinct}
    coords: Coords = {
        "choice": np.array(labels, object),
        "choice_token": (("trial", "choice"), np.array([[choice[0] for choice in own] for own in tokens], np.int64)),
        "choice_text": (("trial", "choice"), np.array([scored[own] for own in tokens], object)),
    }
    if (numbers := _values(values, labels)) is not None:
        coords["value"] = "choice", numbers
    if correct is not None:
        coords["correct_choice"] = "trial", _correct_choices(correct, labels, texts, scope)
    return Choices(tokens, is_whole), coords


def _first_tokens_suffice(choices: Sequence[Tokens], continuations: Continuations) -> bool:
    if len({choice[0] for choice in choices}) < max(len(choices), 2):
        return False
    for choice in choices:
        first, text = continuations.text(choice[:1]), continuations.text(choice)
        cuts_number = any(number.start() < len(first) < number.end() for number in _NUMBER.finditer(text))
        if cuts_number or not first.replace(BROKEN, "").strip():  # part of a character is no more than a space
            return False
    return True


def _values(values: ValuesLike, labels: Sequence[str]) -> np.ndarray | None:
    if values is None:
        return np.array([float(each) for each in labels]) if all(each.strip().isdecimal() for each in labels) else None
    numbers = [values.get(label, np.nan) for label in labels] if isinstance(values, Mapping) else values
    if np.shape(numbers) != (len(labels),) or not np.isfinite(numbers).all():
        raise StreambankError(f"`values` must give a number for each of the {len(labels)} choices.")
    return np.array(numbers, float)


def _correct_choices(correct: str, labels: list[str], texts: Sequence[Sequence[str]], scope: Scope) -> np.ndarray:
    """Each trial's right choice, by number. `correct` is a choice, or a column that names one in each trial."""
    if correct in labels:
        return np.full(len(texts), labels.index(correct))
    if not isinstance(correct, str) or correct not in scope.trials.coords:
        raise StreambankError(
            f"correct is {correct!r}. Give one of {listing(map(repr, labels))}, or a column that names one."
        )
    found, names = [], [label.strip() for label in labels]
    for trial, named, own in zip(scope.trials.trial.values, fill_from_labels(f"{{{correct}}}", scope.trials), texts):
        matching = [i for i, text in enumerate(own) if named.strip() in (names[i], text.strip())]
        if len(matching) != 1:
            raise StreambankError(
                f"In trial {trial}, {correct!r} is {named!r}, which is not just one of the choices. Fix that value."
            )
        found += matching
    return np.array(found)
