"""`sb.plot_pca`: the trials at one site, on their first two principal components."""

from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from streambank.analysis.massive import massive_trials, report_massive
from streambank.analysis.plots.canvas import COLOURS, MARKERS, STYLE, Plot, literal, panels
from streambank.analysis.plots.names import cell_name
from streambank.analysis.prefixes import same_in_every_trial
from streambank.analysis.probing.targets import Target, read_target
from streambank.analysis.sites import Data, Features, as_dataset, complete_trials, load, model_id, require_finite
from streambank.errors import StreambankError, listing

MOST_CLASSES = 21  # whose legend fits beside the panel
MISSING = "0.75"  # the grey of a trial that has no label


def plot_pca(
    data: Data,
    by: str | None = None,
    *,
    site: str | None = None,
    keep_massive: bool = False,
    ax: Axes | None = None,
    path: Any = None,
) -> Figure:
    """Plot the trials of one layer and position on their first two principal components, coloured `by` a column.

    Rare trials of massive norm, which would be the first component, are left out unless `keep_massive`.
    """
    data = as_dataset(data, site)
    features = Features.of(data)
    model_id(data)
    for dim in ("layer", "position"):
        if data.sizes[dim] > 1:
            raise StreambankError(
                f"A PCA is of one site. Select with .sel({dim}=...) from {listing(data[dim].values)}."
            )
    data = data.isel(trial=complete_trials(data))
    where = _site_name(data, features)
    values = load(data.resid.data[:, 0, 0])
    require_finite(values, where)
    keep_massive = keep_massive or not features.can_be_massive
    massive = np.zeros(len(values), bool) if keep_massive else massive_trials(np.linalg.norm(values, axis=1))
    left_out = report_massive(data.trial.values[massive])
    data, values = data.isel(trial=~massive), values[~massive]
    if len(values) < 3 or values.shape[1] < 2 or same_in_every_trial(data).all() or not np.ptp(values, axis=0).any():
        raise StreambankError(
            f"A PCA needs three or more trials that differ at {where}. Use more, or a later position."
        )
    labels = None if by is None else read_target(data, by, None, np.ones(len(values), bool))
    if labels and len(labels.classes or ()) > MOST_CLASSES:
        raise StreambankError(f"{by!r} has too many values to tell apart. Use a column with up to {MOST_CLASSES}.")
    points, shares = _components(values)
    with matplotlib.rc_context(STYLE):
        figure, (drawn,) = panels(1, given=ax)
        _draw_points(drawn, points, labels)
        note = f" ({len(left_out)} of massive norm left out)" if left_out else ""
        xlabel, ylabel = (f"PC {i} ({share:.1%} of the variance)" for i, share in enumerate(shares, 1))
        drawn.set(title=f"{where}: {len(points):,} trials{note}", xlabel=xlabel, ylabel=ylabel)
        drawn.set_aspect("equal", "datalim")  # or else distances would mislead
    if path is not None:
        Plot.write(figure, path)
    return figure


def _site_name(data: xr.Dataset, features: Features) -> str:
    own = {dim: label for dim, label in features.labels.items() if np.ndim(label) == 0}
    cell = own | {dim: data[dim].item() for dim in ("layer", "position")}
    return ", ".join([*features.attrs.values(), *(cell_name(dim, label) for dim, label in cell.items())])


def _components(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The trials' coordinates (trial, 2), and each component's share of the variance."""
    from sklearn.decomposition import PCA

    pca = PCA(2, svd_solver="arpack" if min(values.shape) > 2 else "full", random_state=0)
    return pca.fit_transform(values.astype(float)), pca.explained_variance_ratio_


def _draw_points(ax: Axes, points: np.ndarray, labels: Target | None) -> None:
    style: dict[str, Any] = {"s": float(np.clip(4000 / len(points), 2, 20)), "alpha": 0.8, "linewidths": 0}
    if labels is None:
        ax.scatter(*points.T, color=COLOURS[0], **style)
        return
    # matplotlib leaves a label that starts with "_" out of the legend, so each starts with a space
    if (missing := np.isnan(labels.values)).any():
        ax.scatter(*points[missing].T, color=MISSING, label=" missing", **style)
    if labels.classes is None:
        x, y = points[~missing].T
        drawn = ax.scatter(x, y, c=labels.values[~missing], cmap="viridis", **style)
        ax.figure.colorbar(drawn, ax=ax, label=literal(labels.name))
    for i, name in enumerate(labels.classes or ()):
        marker, colour = MARKERS[i % len(MARKERS)], COLOURS[i % len(COLOURS)]
        ax.scatter(*points[labels.values == i].T, marker=marker, color=colour, label=f" {literal(name)}", **style)
    if labels.classes:
        ax.legend(
            title=literal(labels.name), loc="upper left", bbox_to_anchor=(1, 1), markerscale=(20 / style["s"]) ** 0.5
        )
    elif missing.any():
        ax.legend()
