"""The report's opening figure: where a swap moves the rating, from the answer to PANL to CC."""

import matplotlib
from matplotlib.ticker import MaxNLocator

from streambank.analysis.plots.canvas import COLOURS, MARKERS, STYLE, Plot, literal
from streambank.confidence.effects import Effect

SITES = {
    "last answer": ("the answer's last token", COLOURS[1]),
    "PANL": ("PANL, the newline after it", COLOURS[0]),
    "CC": ("CC, where the rating is given", COLOURS[2]),
    "PANL+1": ("PANL+1, a control", "0.5"),
}


def short_name(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2]


def flow_figure(swap: Effect, model: str, depth: int) -> Plot:
    layers = swap.values.layer.values
    with matplotlib.rc_context(STYLE):
        figure = Plot(figsize=(7.4, 3.9), layout="constrained")
        ax = figure.subplots()
        for (position, (label, colour)), marker in zip(SITES.items(), MARKERS):
            mean, interval = swap.at(position).mean(0), swap.bounds(position, corrected=False)
            style = {"linestyle": "--", "linewidth": 1.2} if position == "PANL+1" else {"linewidth": 2}
            ax.plot(layers, mean, marker=marker, markersize=4, color=colour, label=label, **style)
            ax.fill_between(layers, *interval, color=colour, alpha=0.15, linewidth=0)
        ax.axhline(0, color="0.8", linewidth=0.6, zorder=0)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set(xlabel=f"layer, of {depth}", ylabel="shift in confidence towards the donor")
        ax.set_title(literal(f"Where confidence is, in {short_name(model)}"), loc="left")
        figure.legend(title="Swapped at", loc="outside right upper", alignment="left")
        figure.supxlabel(f"Bands are 95% intervals; {swap.trials} trials.", fontsize=8, color="0.35")
    return figure
