"""Finding the activations of each trial's donor.

They come from the first of these that has them: the dataset as it was passed; its store's other tokens; or a pass of
the model on the donor's tokens. The last two stand in only for a dataset whose activations have not been changed.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from streambank.analysis.sites import as_dataset, load, model_id, require_finite, with_trial_dim
from streambank.errors import StreambankError, listing
from streambank.inputs.positions import Layout
from streambank.inputs.prompts import token_rows
from streambank.interventions.edits.base import About
from streambank.interventions.grid import Grid, as_list
from streambank.interventions.scope import Scope
from streambank.interventions.vectors import in_order
from streambank.provenance import stores_behind
from streambank.store.datasets import open_store, source_of
from streambank.store.fingerprints import fingerprint
from streambank.store.padded import PackedTokens
from streambank.workers.engine.runs import Borrowed, Reached, common_prefix
from streambank.workers.jobs.cells import Cell, PerTrial, Piece, Placed, Ranges, Trial
from streambank.workers.model.sites import Part, Site

_STORED = ("resid", "attn", "mlp", "heads", "neurons", "pattern")
COMPARED_TRIALS = 8  # with their store's, at every site: a change to a dataset is seldom made to a few trials alone


@dataclass(eq=False)
class DonorValues(PerTrial):
    ranges: dict[str, Ranges]  # in each trial's donor, by expression
    given: xr.DataArray | None = None  # (trial, layer, position or token, the site's own), from the dataset
    packed: PackedTokens | None = field(default=None, compare=False)
    packed_content: str | None = None
    prompts: list[np.ndarray] | None = None  # the donors' own, if some values must be computed
    alike: np.ndarray | None = None  # for how many leading tokens the swap would put back what is there
    values: dict[tuple[Site, str], list[np.ndarray]] = field(default_factory=dict, compare=False)  # on the worker

    per_trial = ("ranges", "given", "prompts", "alike")

    @classmethod
    def find(
        cls, source: xr.Dataset | xr.DataArray, donors: object, scope: Scope, grid: Grid
    ) -> tuple["DonorValues", About]:
        """With no `donors`, each trial is its own."""
        require_same_site(source, grid)
        trials, source = scope.trials, _as_source(source, grid)
        scope.admit([model_id(source)], "The donors")
        ids = as_list(trials.trial if donors is None else donors)
        width = math.prod(source.sizes.get(dim, size) for dim, size in grid.shape.items())
        if len(ids) != trials.sizes["trial"] or width != grid.width:
            raise StreambankError(
                f"There are {len(ids)} donors of width {width} for {trials.sizes['trial']} trials of width "
                f"{grid.width}. Give one donor for each trial, in order, from the same model."
            )
        data = source.isel(trial=_rows(source, ids))
        coords = {"donor": ("trial", np.array(ids))}
        if "prompt_id" in data:
            coords["donor_prompt_id"] = "trial", data.prompt_id.values
            _check_own_prompts(data, scope, are_meant=donors is None)
        found = cls._of(data, scope, grid)
        named = found.given.data if found.given is not None else found.prompts
        about = About(
            {"donors": fingerprint([named, [values for _, values in coords.values()], found.packed_content])},
            coords=coords,
            attrs=getattr(donors, "attrs", {}),
            present=grid.positions.present(found.ranges),
            reads=stores_behind(source),
        )
        return found, about

    @classmethod
    def _of(cls, data: xr.Dataset, scope: Scope, grid: Grid) -> "DonorValues":
        labels, expressions = [site.label for site in grid.layers.sites], list(grid.positions.ranges)
        given = None
        if grid.part.label in data and grid.part != Part.PATTERN:
            given = in_order(data[grid.part.label], grid.shape).transpose("trial", "layer", ..., *grid.shape)
            wanted: dict[str, Sequence[int | str]] = {"layer": labels, "position": expressions}
            held = {dim: data[dim].values.tolist() for dim in wanted if dim in given.dims}
            # In one step: a lazy array's name depends on its steps, and stored results hold a hash of it.
            given = given.sel({dim: [each for each in wanted[dim] if each in held[dim]] for dim in held})
            given = given.reset_coords(drop=True)
        found = cls({each: _locate(each, data, scope, grid) for each in expressions}, given)
        lacking = [(label, each) for label in labels for each in expressions if not found._is_given(label, each)]
        if not lacking:
            return found
        if "token_id" not in data or not _is_as_stored(data):
            raise StreambankError(
                f"The source has no layer {lacking[0][0]} at {lacking[0][1]!r}, and its activations differ from its "
                "store's, so that can't be read or computed. Sweep only the layers and positions that it holds, or "
                "pass it as sb.open gives it."
            )
        if grid.part == Part.RESID and "packed_start" in data and (packed := _packed(data)):
            found.packed, found.packed_content = packed, packed.content
        if not all(found._is_packed(label) for label, _ in lacking):
            if data.attrs.get("edits") or model_id(data) not in (None, scope.spec.id):
                raise StreambankError(
                    f"The source holds no layer {lacking[0][0]} at {lacking[0][1]!r}, and it was made with edits or by "
                    "another model, so this one can't compute that. Extract it with those layers and all_tokens=True."
                )
            found.prompts = token_rows(data)
            is_computed = found.packed is None and len(lacking) == len(labels) * len(expressions)
            if is_computed and not scope.has_edits:
                aligned = np.all([found.ranges[each][0] == grid.positions.ranges[each][0] for each in expressions], 0)
                found.alike = aligned * np.array(list(map(common_prefix, zip(found.prompts, scope.prompts))))
        return found

    def _is_given(self, label: int | str, expression: str) -> bool:
        if self.given is None or label not in self.given.layer.values.tolist():
            return False
        return "token" in self.given.dims or expression in self.given.position.values.tolist()

    def _is_packed(self, label: int | str) -> bool:
        return self.packed is not None and label in ("embed", *self.packed.layers)

    def for_trials(self, rows: np.ndarray) -> "DonorValues":
        own = super().for_trials(rows)
        own.packed, own.values = self.packed and self.packed.of_rows(rows), {}
        return own

    def load(self, placed: Placed) -> None:
        """Read a job's share, on its worker."""
        for site in placed.sites:
            given = [each for each in placed.ranges if self._is_given(site.label, each)]
            self._load_given(site, given)
            if (others := [each for each in placed.ranges if each not in given]) and self._is_packed(site.label):
                self._load_packed(site, others)

    def _load_given(self, site: Site, expressions: Sequence[str]) -> None:
        if self.given is None or not expressions:
            return
        by_token, layer = "token" in self.given.dims, self.given.sel(layer=site.label)
        values = load((layer if by_token else layer.sel(position=list(expressions))).data).astype(np.float32)
        values = values.reshape(*values.shape[:2], -1)
        for i, expression in enumerate(expressions):
            ends = zip(values, *self.ranges[expression])
            own = [row[start:stop] if by_token else row[i : i + (stop > start)] for row, start, stop in ends]
            require_finite(np.concatenate(own), f"layer {site.label}, position {expression} of the donors")
            self.values[site, expression] = own

    def _load_packed(self, site: Site, expressions: Sequence[str]) -> None:
        assert self.packed is not None
        starts = self.packed.starts
        spans = [at + np.arange(a, b) for each in expressions for at, a, b in zip(starts, *self.ranges[each])]
        parts = np.split(self.packed.read(site.label, np.concatenate(spans)), np.cumsum(list(map(len, spans)))[:-1])
        for i, expression in enumerate(expressions):
            self.values[site, expression] = parts[i * len(starts) : (i + 1) * len(starts)]

    def sources(self, trial: Trial) -> Sequence[np.ndarray]:
        return [self.prompts[trial.number]] if self.prompts else ()

    def where_changed(self, cell: Cell) -> Cell:
        """A cell without its tokens before the first in which the trial and its donor differ."""
        if self.alike is None or cell.tokens[0] >= self.alike[cell.trial.number]:
            return cell
        return cell.among(np.arange(len(cell.trial.tokens)) >= self.alike[cell.trial.number])

    def operand(self, site: Site, cell: Cell, piece: Piece) -> Callable[[Reached], np.ndarray | Borrowed]:
        row = cell.trial.number
        if (site, piece.expression) in self.values:
            values = self.values[site, piece.expression][row]
            return lambda reached: values[piece.places[reached.places]]
        assert self.prompts is not None
        run, tokens = cell.unedited[self.prompts[row].tobytes()], self.ranges[piece.expression][0][row] + piece.places
        return lambda reached: Borrowed(run, tokens[reached.places])


def require_same_site(source: object, grid: Grid) -> None:
    name = source.name if isinstance(source, xr.DataArray) else None
    if name in _STORED and name != grid.part.label:
        raise StreambankError(
            f"These are values of {name!r}, and the edit is made at {grid.part.label!r}. Give site={name!r}; or, if "
            f"that is meant, .rename({grid.part.label!r}) them."
        )


def _as_source(source: object, grid: Grid) -> xr.Dataset:
    """A dataset of trials. Its activations are by position or, as `sb.tokens` gives them, by token."""
    if isinstance(source, xr.DataArray) and grid.part != Part.RESID:
        for dim in {"layer", "position"} & source.coords.keys() - set(source.dims):
            source = source.expand_dims(dim)
        if missing := {"layer", "position", *grid.shape} - set(source.dims):
            raise StreambankError(f"The source lacks {listing(missing)}. Give ds.{grid.part.label}, or all of ds.")
        return with_trial_dim(source.to_dataset(name=grid.part.label).assign_attrs(source.attrs))
    if isinstance(source, xr.DataArray) and "token" in source.dims:
        if source.token.values.tolist() != list(range(source.sizes["token"])):
            raise StreambankError("The source has lost some of its tokens. Select trials, but not along `token`.")
        data = as_dataset(source.drop_vars("position", errors="ignore").rename(token="position"))
        return data.rename(position="token")
    if isinstance(source, xr.Dataset) and "resid" not in source and "token_id" in source:
        return with_trial_dim(source)
    return as_dataset(source)  # type: ignore[arg-type]


def _rows(source: xr.Dataset, ids: list[object]) -> list[int]:
    rows: dict[object, int] = {}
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


def _check_own_prompts(data: xr.Dataset, scope: Scope, are_meant: bool) -> None:
    are_own = bool((data.prompt_id.values == scope.trials.prompt_id.values).all())
    if are_meant and not are_own:
        raise StreambankError(
            "The source's trials have other prompts than the trials with the same numbers here. To swap between "
            "prompts, say which goes where with donors=."
        )
    is_plain = not data.attrs.get("edits") and model_id(data) == scope.spec.id
    if are_own and is_plain and not scope.has_edits and _is_as_stored(data, trials=data.sizes["trial"]):
        raise StreambankError(
            "Every trial is its own donor, and the source's activations are as the model gave them, so the swap would "
            "change nothing. Use sb.match_donors."
        )


def _is_as_stored(data: xr.Dataset, trials: int = COMPARED_TRIALS) -> bool:
    """Whether a dataset has no activations, or its first trials have the very ones of its store."""
    if not (names := [name for name in _STORED if name in data]):
        return True
    if "position" not in data[names[0]].dims or (path := source_of(data)) is None or "prompt_id" not in data:
        return False
    stored, own = open_store(path), data.isel(trial=slice(trials))
    row_of = {prompt: row for row, prompt in enumerate(stored.prompt_id.values)}
    numbers = own.trial.values
    # A repeated prompt is looked for under its own number first, since its repeats may differ in rounding.
    rows = [
        number
        if number in stored.indexes["trial"] and stored.prompt_id.values[number] == prompt
        else row_of.get(prompt)
        for number, prompt in zip(numbers.tolist(), own.prompt_id.values)
    ]
    sites = {dim: own[dim].values.tolist() for dim in ("layer", "position")}
    if None in rows or not all(set(labels) <= set(stored[dim].values.tolist()) for dim, labels in sites.items()):
        return False
    for name in names:
        if name not in stored or stored[name].shape[3:] != own[name].shape[3:]:
            return False
        ours, theirs = own[name].transpose(*stored[name].dims).data, stored[name].isel(trial=rows).sel(sites).data
        if not all(np.allclose(load(ours[:, i]), load(theirs[:, i]), 1e-6, 0, True) for i in range(ours.shape[1])):
            return False
    return True


def _packed(data: xr.Dataset) -> PackedTokens | None:
    """The donors' tokens, if one store holds them all."""
    try:
        return PackedTokens.of(data)
    except StreambankError:
        return None


def _locate(expression: str, data: xr.Dataset, scope: Scope, grid: Grid) -> Ranges:
    """An expression's tokens in each donor."""
    ours = grid.positions.ranges[expression]
    length = ours[1] - ours[0]
    if (
        "span_start" not in data
        and "prompt_id" in data
        and (data.prompt_id.values == scope.trials.prompt_id.values).all()
    ):
        start, stop = ours
    elif "n_tokens" in data:
        start, stop = Layout.of(data).locate(expression)
    elif expression in data.get("position", xr.DataArray([])).values.tolist():
        start, stop = np.zeros_like(length), np.ones_like(length)
    else:
        raise StreambankError(f"The source has no position {expression!r}. Sweep the positions that it has.")
    if grid.positions.is_each and "n_tokens" in data and (data.n_tokens.values != scope.layout.lengths).any():
        raise StreambankError(
            "positions='each' pairs tokens by number, so each donor must be as long as its trial. Use named positions."
        )
    if grid.part == Part.PATTERN and ((start != ours[0]) & (stop > start) & (length > 0)).any():
        raise StreambankError(
            f"Attention weights pair keys by number, so {expression!r} must be the same token in each trial and its "
            "donor. Match their lengths."
        )
    if (differ := (stop - start != length) & (stop > start) & (length > 0)).any():
        row = differ.argmax()
        raise StreambankError(
            f"{expression!r} is {length[row]} tokens in swept trial {row} and {(stop - start)[row]} in its donor. "
            f"Match their lengths, or swap one token, such as {expression}[-1]."
        )
    return start, stop
