"""Several finished studies side by side, by relative depth. It reads only their summaries and tables of peaks."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib
import pandas as pd

from streambank.analysis.plots.canvas import STYLE, Plot, literal, panels
from streambank.confidence.claims import CLAIMS
from streambank.confidence.effects import UNITS
from streambank.confidence.flow import SITES, short_name
from streambank.confidence.pages import embedded, write_page
from streambank.errors import StreambankError
from streambank.studies.outputs import Location, Outputs

MARKERS = {"PANL": "o", "CC": "s"}
LAYER_COLUMNS = ["study", "experiment", "position", "onset layer", "onset depth", "peak layer", "peak depth", "effect"]


class Comparison(NamedTuple):
    verdicts: pd.DataFrame
    layers: pd.DataFrame
    page: str


@dataclass(frozen=True)
class _Finished:
    url: str
    summary: dict[str, Any]
    peaks: pd.DataFrame | None  # None if its confidence is unusable, or nothing was edited

    @classmethod
    def read(cls, location: Location) -> "_Finished":
        folder = Outputs(location)
        try:
            summary = json.loads(folder.files.read("summary.json"))
            has_peaks = summary["usable"] and "peaks.csv" in folder.files.names("tables")
        except (OSError, ValueError, KeyError, TypeError):
            raise StreambankError(
                f"{folder.url} holds no finished confidence study. Give the folder that has its summary.json; if the "
                "study was stopped, run it again to finish it."
            ) from None
        peaks = (
            pd.read_csv(io.BytesIO(folder.files.read("tables/peaks.csv")), dtype={"prompt": str}) if has_peaks else None
        )
        return cls(folder.url, summary, peaks)

    @property
    def prompt(self) -> str:
        """The main format. A summary that names none is from when that was always the class prompt."""
        return self.summary.get("format", "class") or "none usable"

    @property
    def depth(self) -> int:
        return self.summary["settings"]["n_layers"]

    @property
    def name(self) -> str:
        return f"{short_name(self.summary['settings']['model'])}, {self.prompt}"

    def verdicts(self) -> dict[str, Any]:
        claims = {claim: self.summary.get(claim, "not judged") for claim in CLAIMS}
        return {"layers": self.depth, "usable": "yes" if self.summary["usable"] else "no", **claims}

    def layers(self, name: str) -> list[list[Any]]:
        """A layer's depth is the share of the model's blocks that have run by its output."""
        if self.peaks is None:
            return []
        main = self.peaks[(self.peaks.prompt == self.prompt) & self.peaks.position.isin(list(MARKERS))]
        columns = ["experiment", "position", "onset layer", "peak layer", "effect"]
        return [
            [name, experiment, position, onset, (onset + 1) / self.depth, peak, (peak + 1) / self.depth, effect]
            for experiment, position, onset, peak, effect in main[columns].itertuples(index=False)
        ]


def compare_studies(folders: Sequence[Location], out: Location) -> Comparison:
    studies, folder = [_Finished.read(each) for each in folders], Outputs(out)
    names = [study.name for study in studies]
    names = [name if names.count(name) == 1 else f"{name} ({i + 1})" for i, name in enumerate(names)]
    verdicts = pd.DataFrame(
        {"study": name, **study.verdicts(), "folder": study.url} for name, study in zip(names, studies)
    )
    rows = [row for name, study in zip(names, studies) for row in study.layers(name)]
    layers = pd.DataFrame(rows, columns=LAYER_COLUMNS).astype({"onset layer": "Int64"})
    folder.table("comparison-verdicts.csv", verdicts)
    folder.table("comparison-layers.csv", layers)
    image = embedded(folder, "comparison.png", _figure(layers, names))
    page = write_page(folder, "comparison.html", {"verdicts": verdicts, "layers": layers, "image": image})
    return Comparison(verdicts, layers, page)


def _figure(layers: pd.DataFrame, names: list[str]) -> Plot:
    with matplotlib.rc_context(STYLE):
        figure, axes = panels(len(UNITS), height=0.9 + 0.35 * len(names), sharex=True, sharey=True)
        for ax, experiment in zip(axes, UNITS):
            own = layers[layers.experiment == experiment]
            onsets = own.pivot(index="study", columns="position", values="onset depth")
            onsets = onsets.reindex(index=names, columns=list(MARKERS)).astype(float)
            rows = range(len(names))
            ax.hlines(rows, onsets.PANL, onsets.CC, color="0.75", zorder=0)
            for position, marker in MARKERS.items():
                ax.plot(onsets[position], rows, marker, color=SITES[position][1], label=position, alpha=0.85)
            ax.set_yticks(rows, map(literal, names))
            ax.set(title=experiment, xlim=(0, 1.03), ylim=(len(names) - 0.5, -0.5))
        figure.supxlabel("relative depth at which the effect reaches half its peak", fontsize=9)
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper")
    return figure
