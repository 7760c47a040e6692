"""Text whose tokens are shaded by a number, as HTML. All of the user's text is escaped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

# Low, middle and high: Okabe and Ito's sky blue and orange, on both of which black text can be read.
SHADES = np.array([(86, 180, 233), (255, 255, 255), (230, 159, 0)])
_BOX = "background:#fff;color:#000;padding:8px;font:13px/1.7 monospace"  # the same in a dark notebook
_TOKEN = "border-right:1px solid #ddd"


class Piece(NamedTuple):
    """A token, or the few that make up one character."""

    text: str
    first: int  # its token's number
    values: np.ndarray  # one for each token; NaN where there is none


@dataclass(frozen=True, repr=False)
class ShadedText:
    """It shows itself in a notebook."""

    prompts: Mapping[str, Sequence[Piece]]  # by heading
    label: str
    limits: tuple[float, float]

    def __repr__(self) -> str:
        return f"<{len(self.prompts)} prompts shaded by {self.label}; .write(path) saves them as HTML>"

    def _repr_html_(self) -> str:
        low, high = self.limits
        steps = (self._shaded(f" {each:.3g} ", each) for each in np.linspace(low, high, 5))
        lines = [f'<div style="white-space:pre-wrap">{escape(self.label)}: {"".join(steps)}</div>']
        for heading, pieces in self.prompts.items():
            lines.append(f'<div style="color:#666;margin-top:6px">{escape(heading)}</div>')
            lines.append(f'<div style="white-space:pre-wrap">{"".join(map(self._token, pieces))}</div>')
        # These two classes ask MathJax not to typeset whatever stands between dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore" style="{_BOX}">{"".join(lines)}</div>'

    def write(self, path: str | PathLike[str]) -> None:
        """Save a page that needs no other file."""
        Path(path).write_text(f'<!doctype html><meta charset="utf-8">{self._repr_html_()}', encoding="utf-8")

    def _token(self, piece: Piece) -> str:
        known = piece.values[~np.isnan(piece.values)]
        strongest = known[abs(known - np.mean(self.limits)).argmax()] if len(known) else np.nan
        hint = ", ".join(f"token {i}: {value:.4g}" for i, value in enumerate(piece.values, piece.first))
        return self._shaded(piece.text.replace("\n", "↵\n"), strongest, hint)

    def _shaded(self, text: str, value: float, hint: str = "") -> str:
        style = "color:#888"
        if not np.isnan(value):
            stops = np.linspace(*self.limits, len(SHADES))
            style = "background:#" + "".join(f"{round(np.interp(value, stops, each)):02x}" for each in SHADES.T)
        return f'<span title="{hint}" style="{style};{_TOKEN}">{escape(text)}</span>'
