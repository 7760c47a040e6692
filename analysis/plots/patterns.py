"""Attention patterns, with the tokens that are attended to along the bottom."""

from typing import Any

import numpy as np
import xarray as xr

from streambank.analysis.plots.canvas import Plot, grid_cells, panels
from streambank.analysis.plots.marks import cell_name
from streambank.errors import StreambankError

TOKENS_PER_INCH = 8  # whose labels do not touch
WIDEST = 24  # inches; a longer prompt has only some of its tokens labelled


def plot_patterns(pattern: xr.DataArray, given: Any) -> tuple[Plot, list[str]]:
    """Each row is a head or, for one head, a position or a layer."""
    if pattern.sizes.get("trial", 1) > 1:
        raise StreambankError("Attention is drawn for one trial. Select it, as in sb.attention(ds.sel(trial=0)).")
    pattern = pattern.squeeze([dim for dim in pattern.dims if dim != "token" and pattern.sizes[dim] == 1])
    if "n_tokens" in pattern.coords:
        pattern = pattern.isel(token=pattern["token"].values < int(pattern.n_tokens))
    if "layer" in pattern.dims:
        pattern = pattern.drop_sel(layer="embed", errors="ignore") if pattern.layer.dtype == object else pattern
    down = next((dim for dim in ("head", "position", "layer") if dim in pattern.dims), "")
    pattern = pattern if down else pattern.expand_dims({down: [""]})
    cells, count = grid_cells(pattern, (down, "token")), pattern.sizes["token"]
    pattern = pattern.compute()
    width = min(count / TOKENS_PER_INCH + 2, WIDEST)
    figure, axes = panels(len(cells), 1 if width > 4.5 else None, given=given)
    if given is None:
        figure.set_figwidth(max(figure.get_figwidth(), width))
    has_text = "token_text" in pattern.coords
    labels = [_visible(str(each)) for each in pattern["token_text" if has_text else "token"].values]
    ticks = np.arange(0, count, -(-count // (WIDEST * TOKENS_PER_INCH)))
    for ax, cell in zip(axes, cells):
        part = pattern.isel(cell).transpose(down, "token")
        image = ax.imshow(part.values, aspect="auto", cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
        ax.figure.colorbar(image, ax=ax, label="attention")
        ax.set_xticks(ticks, [labels[at] for at in ticks], rotation=90, fontsize=8)
        ax.set_yticks(range(part.sizes[down]), map(str, part[down].values))
        fixed = [dim for dim in ("layer", "head", "position") if dim in part.coords and not part[dim].ndim]
        ax.set(title=", ".join(cell_name(dim, part[dim].item()) for dim in fixed), xlabel="attended token", ylabel=down)
    return figure, [] if has_text else ["Tokens are shown by number; sb.attention gives their text."]


def _visible(text: str) -> str:
    return text.replace("\n", "\\n").replace("\t", "\\t").strip() or "·"
