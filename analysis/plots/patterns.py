"""Attention patterns, with the tokens that are attended to along the bottom."""

from typing import Any

import xarray as xr

from streambank.analysis.plots.canvas import TOKENS_PER_INCH, Plot, grid_cells, literal, panels
from streambank.analysis.plots.maps import label_columns, label_rows
from streambank.analysis.plots.names import cell_name, has_token_text, token_label
from streambank.analysis.tables import TOKEN_TEXT
from streambank.errors import StreambankError


def plot_patterns(pattern: xr.DataArray, given: Any) -> tuple[Plot, list[str]]:
    """Each row is a head or, for one head, a position or a layer."""
    if pattern.sizes.get("trial", 1) > 1:
        raise StreambankError("Attention is drawn for one trial. Select it, as in sb.attention(ds.sel(trial=0)).")
    pattern = pattern.squeeze([dim for dim in pattern.dims if dim != "token" and pattern.sizes[dim] == 1])
    if "n_tokens" in pattern.coords:
        pattern = pattern.isel(token=pattern["token"].values < int(pattern.n_tokens))
    if "layer" in pattern.dims and pattern.layer.dtype == object:
        pattern = pattern.drop_sel(layer="embed", errors="ignore")
    down = next((dim for dim in ("head", "position", "layer") if dim in pattern.dims), "")
    pattern = pattern if down else pattern.expand_dims({down: [""]})
    cells, count = grid_cells(pattern, (down, "token")), pattern.sizes["token"]
    pattern = pattern.compute()
    figure, axes = panels(len(cells), given=given, tokens=count)
    has_text = has_token_text(pattern, "token")
    labels = [literal(token_label(str(each))) for each in pattern[TOKEN_TEXT if has_text else "token"].values]
    for ax, cell in zip(axes, cells):
        part = pattern.isel(cell).transpose(down, "token")
        image = ax.imshow(part.values, aspect="auto", cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
        label_columns(ax, labels, TOKENS_PER_INCH, rotation=90, fontsize=8)
        label_rows(ax, part[down].values)
        ax.figure.colorbar(image, ax=ax, label="attention")
        fixed = [dim for dim in ("layer", "head", "position") if dim in part.coords and not part[dim].ndim]
        ax.set(title=", ".join(cell_name(dim, part[dim].item()) for dim in fixed), xlabel="attended token", ylabel=down)
    return figure, [] if has_text else ["Tokens are shown by number; sb.attention gives their text."]
