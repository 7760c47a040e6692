"""Self-contained pages, in which all text is escaped."""

import base64
from collections.abc import Mapping
from typing import Any

import jinja2
import pandas as pd

from streambank.studies.outputs import Outputs


def _cell(value: Any) -> str:
    if pd.isna(value):
        return "–"
    if isinstance(value, float):
        return f"{round(value, 3) + 0:.3f}"  # adding 0 drops the sign of -0
    return f"{value:,}" if isinstance(value, int) else str(value)


def embedded(out: Outputs, name: str, figure: Any) -> str:
    """Save a figure, and give it as the source of an image."""
    return "data:image/png;base64," + base64.b64encode(out.figure(name, figure)).decode()


def write_page(out: Outputs, name: str, values: Mapping[str, Any]) -> str:
    """Fill the package's template of this name, and give the page's path."""
    loader = jinja2.PackageLoader("streambank.confidence", "")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters["cell"] = _cell
    out.write(name, pages.get_template(name).render(values).encode())
    return out.path(name)
