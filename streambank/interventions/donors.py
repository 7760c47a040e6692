"""Donors for swaps and paired-prompt patching: choosing them, and finding their activations."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from streambank.analysis.probing.folds import codes
from streambank.analysis.sites import as_dataset, complete_trials, load, model_id, require_finite, with_trial_dim
from streambank.errors import StreambankError, listing
from streambank.inputs.positions import Layout
from streambank.interventions.grid import Layers, Positions, Ranges, as_list
from streambank.models import layer_labels
from streambank.store.fingerprints import fingerprint
from streambank.store.padded import PackedTokens
from streambank.workers.model.spec import ModelSpec

log = logging.getLogger("streambank")


def match_donors(
    recipients: xr.Dataset,
    pool: xr.Dataset,
    *,
    spans: Sequence[str] = ("question", "answer"),
    bins: int = 10,
    seed: int = 0,
) -> xr.DataArray:
    """For each recipient, a random trial of `pool` whose spans' token lengths fall in the same quantile bins.

    Without one, the nearest bins serve, earlier spans first. No trial gets its own prompt. `attrs` has the match rates.
    """
    recipients, pool, spans = with_trial_dim(recipients), with_trial_dim(pool), as_list(spans)
    pool = pool.isel(trial=complete_trials(pool)) if "token_index" in pool else pool
    layouts = Layout.of(recipients), Layout.of(pool)
    if unknown := [span for span in spans if any(span not in layout.spans for layout in layouts)]:
        raise StreambankError(
            f"There is no span {listing(unknown)} to match on. Give spans= from: {listing(layouts[0].spans)}."
        )
    ours, theirs = (np.stack([each.spans[span][1] - each.spans[span][0] for span in spans], 1) for each in layouts)
    edges = np.quantile(np.vstack([ours, theirs]), np.arange(1, bins) / bins, axis=0)
    our_bins, their_bins = ((lengths[:, None] > edges).sum(1) for lengths in (ours, theirs))
    random, chosen = np.random.default_rng(seed), []
    cells, cell_of = np.unique(their_bins, axis=0, return_inverse=True)
    members = [np.flatnonzero(cell_of.ravel() == i) for i in range(len(cells))]
    ids, own_ids = np.split(codes(np.concatenate([pool.prompt_id, recipients.prompt_id])), [pool.sizes["trial"]])
    for own, prompt in zip(our_bins, own_ids):
        for cell in np.lexsort(np.abs(cells - own).T[::-1]):
            if len(others := members[cell][ids[members[cell]] != prompt]):
                chosen.append(random.choice(others))
                break
        else:
            raise StreambankError("The pool holds no prompt other than a recipient's own. Use a larger pool.")
    same = our_bins == their_bins[chosen]
    attrs = {"match_rate": float(same.all(1).mean())}
    for i, span in enumerate(spans):
        attrs |= {
            f"{span}_match_rate": float(same[:, i].mean()),
            f"{span}_length_gap": float(np.abs(ours - theirs[chosen])[:, i].mean()),
        }
    log.info("Donors match their recipients' length bins in %.0f%% of trials.", 100 * attrs["match_rate"])
    return xr.DataArray(pool.trial.values[chosen], dims="trial", name="donor", attrs=attrs)


class DonorSource:
    """Each swept trial's donor. Stored positions come from the dataset as it was passed; others from its tokens."""

    def __init__(
        self, source: Any, donors: Any, trials: xr.Dataset, spec: ModelSpec, layers: Layers, positions: Positions
    ) -> None:
        source, ids = as_dataset(source), as_list(donors)
        model_id(source, trials)
        if len(ids) != trials.sizes["trial"] or source.sizes["hidden"] != spec.hidden:
            raise StreambankError(
                f"There are {len(ids)} donors of width {source.sizes['hidden']} for {trials.sizes['trial']} trials of "
                f"width {spec.hidden}. Give one donor for each trial, in order, from the same model."
            )
        data = source.isel(trial=_rows(source, ids))
        self.coords = {"donor": ("trial", np.array(ids))}
        if "prompt_id" in data:
            self.coords["donor_prompt_id"] = "trial", data.prompt_id.values
            if (data.prompt_id.values == trials.prompt_id.values).all():
                raise StreambankError(
                    "Every trial is its own donor, so the swap would change nothing. Use sb.match_donors."
                )
        self.positions, self.numbers = positions, sorted({layer for group in layers.groups for layer in group})
        self.labels = layer_labels(self.numbers).tolist()
        stored = data.position.values.tolist()
        self.named = data.resid.sel(
            layer=[each for each in self.labels if each in data.layer.values.tolist()],
            position=[each for each in positions.ranges if each in stored],
        )
        layout = Layout.of(data) if "n_tokens" in data else None
        self.ranges = {each: self._locate(each, layout) for each in positions.ranges}
        self.present = np.stack(
            [np.all([self.ranges[e][1] > self.ranges[e][0] for e in group], 0) for group in positions.groups], 1
        )
        if positions.each and layout and (layout.lengths != trials.n_tokens.values).any():
            raise StreambankError(
                "positions='each' pairs tokens by number, so each donor must be as long as its trial. Use "
                "named positions."
            )
        self.packed = None
        if self.named.shape[1:3] != (len(self.labels), len(positions.ranges)):
            self.packed = self._tokens(data, layout)
        self.fingerprint = fingerprint(
            [self.named.data, [value[1] for value in self.coords.values()], self.packed and self.packed.content]
        )

    def _locate(self, expression: str, layout: Layout | None) -> Ranges:
        ours = np.subtract(*self.positions.ranges[expression][::-1])
        if layout is None:
            if expression not in self.named.position:
                raise StreambankError(f"The source has no position {expression!r}. Sweep the positions that it has.")
            start, stop = np.zeros_like(ours), np.ones_like(ours)
        else:
            start, stop = layout.locate(expression)
        if (differ := (stop - start != ours) & (stop > start) & (ours > 0)).any():
            row = differ.argmax()
            raise StreambankError(
                f"{expression!r} is {ours[row]} tokens in swept trial {row} and {(stop - start)[row]} in its donor. "
                f"Match their lengths, or swap one token, such as {expression}[-1]."
            )
        return start, stop

    def _tokens(self, data: xr.Dataset, layout: Layout | None) -> PackedTokens:
        packed = PackedTokens.of(data)
        for label in self.labels:
            packed.label(label)
        # The store's tokens stand in for the dataset only if its activations are still the stored ones.
        assert layout is not None
        index, layer = next(iter(layout.stored.values())), data.layer.values.tolist()[-1]
        rows = np.flatnonzero(index < layout.lengths)[:8]
        passed, stored = load(data.resid.data[rows, -1, 0]), packed.read(layer, packed.starts[rows] + index[rows])
        if np.linalg.norm(passed - stored) > 1e-6 * np.linalg.norm(stored):
            raise StreambankError(
                "The source's activations differ from its store's, so its other tokens can't be read from there. "
                "Sweep only the layers and positions that it holds, or pass it as sb.open gives it."
            )
        return packed

    def slice(self, trials: slice, positions: slice) -> "_Donors":
        groups = self.positions.groups[positions]
        used = {each for group in groups for each in group}
        stored = [each for each in self.named.position.values.tolist() if each in used]
        named = self.named.isel(trial=trials).sel(position=stored)
        ranges = {each: (self.ranges[each][0][trials], self.ranges[each][1][trials]) for each in used}
        layers = dict(zip(self.numbers, self.labels))
        packed = self.packed and self.packed.of_rows(trials)
        return _Donors(named.data, named.layer.values.tolist(), stored, layers, groups, ranges, packed)


def _rows(source: xr.Dataset, ids: list[Any]) -> list[int]:
    rows: dict[Any, int] = {}
    prompts = source.prompt_id.values if "prompt_id" in source else np.arange(source.sizes["trial"])
    wanted = set(ids)
    for row, label in enumerate(source.trial.values.tolist()):
        if prompts[rows.setdefault(label, row)] != prompts[row] and label in wanted:
            raise StreambankError(
                f"The source has several trials numbered {label}. Number them anew with assign_coords(trial=...)."
            )
    if unknown := [each for each in ids if each not in rows or isinstance(each, bool)]:
        raise StreambankError(
            f"The source has no trial {listing(unknown, 5)}. Donors are values of its `trial` coordinate."
        )
    return [rows[each] for each in ids]


@dataclass(frozen=True)
class _Donors:
    """A job's share of the donors, read on its worker."""

    named: Any
    named_layers: list[Any]
    named_positions: list[str]
    layers: dict[int, Any]
    groups: list[list[str]]
    ranges: dict[str, Ranges]
    packed: PackedTokens | None

    def __call__(self) -> dict[int, list[list[list[np.ndarray]]]]:
        named = load(self.named).astype(np.float32) if self.named.size else None
        found = {}
        for number, layer in self.layers.items():
            direct = self.named_positions if layer in self.named_layers else []
            values = self._from_tokens(layer, [each for each in self.ranges if each not in direct])
            for i, each in enumerate(direct):
                assert named is not None
                site = named[:, self.named_layers.index(layer), i]
                require_finite(site[self.ranges[each][1] > 0], f"layer {layer}, position {each} of the donors")
                values[each] = list(site[:, None])
            found[number] = [[values[each] for each in group] for group in self.groups]
        return found

    def _from_tokens(self, layer: Any, expressions: list[str]) -> dict[str, list[np.ndarray]]:
        if not expressions:
            return {}
        assert self.packed is not None
        spans = [
            np.arange(a, b) + at for each in expressions for at, a, b in zip(self.packed.starts, *self.ranges[each])
        ]
        parts = np.split(self.packed.read(layer, np.concatenate(spans)), np.cumsum([len(span) for span in spans])[:-1])
        count = len(self.packed.starts)
        return {each: parts[i * count : (i + 1) * count] for i, each in enumerate(expressions)}
