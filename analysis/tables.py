"""Results as CSV."""

from typing import Any

import pandas as pd
import xarray as xr

from streambank.analysis.sites import has_exact
from streambank.errors import StreambankError

DETAIL = {"trial", "fold", "shuffle", "choice", "step"}  # the dimensions within a cell; all others make the grid
ESTIMATING = ("gradient", "screen")  # the methods of a sweep that give estimates
TOKEN_TEXT = "token_text"  # the coordinate that names a result's tokens
_KEPT_LABELS = ("exact", TOKEN_TEXT)  # a lone variable's table can't be read without these


def _as_text(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula; an apostrophe keeps it text."""
    return (
        f"'{value}"
        if isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
        else value
    )


def with_exact(result: xr.Dataset) -> xr.Dataset:
    """With `exact` as a coordinate, if any values may be estimates. If the marks have been lost, all are."""
    if has_exact(result):
        return result.set_coords("exact")
    if result.attrs.get("method") in ESTIMATING:
        return result.assign_coords(exact=False)
    return result.drop_vars("exact", errors="ignore")  # a label of the user's


def as_result(result: xr.Dataset | xr.DataArray) -> xr.Dataset:
    if isinstance(result, xr.DataArray):
        name = str(result.name or "value")
        result = result.drop_vars(name, errors="ignore").to_dataset(name=name).assign_attrs(result.attrs)
    return result


def to_frame(result: xr.Dataset | xr.DataArray) -> pd.DataFrame:
    if isinstance(result, xr.DataArray):
        result = as_result(result) if result.name == "exact" else with_exact(as_result(result))
        result = result.drop_vars([name for name in result.coords if name not in (*result.dims, *_KEPT_LABELS)])
    elif summary := [name for name, value in result.data_vars.items() if not DETAIL & set(value.dims)]:
        result = with_exact(result)[summary]
    elif "method" in result.attrs:
        result = with_exact(result)
    if {"head", "neuron"} <= set(result.dims):
        raise StreambankError("One table can't hold both heads and neurons. Select the variables of one of them.")
    frame = result.compute().to_dataframe().reset_index() if result.dims else result.expand_dims("row").to_dataframe()
    if "exact" in frame:  # before the numbers, where it can't be missed
        frame.insert(len(result.dims), "exact", frame.pop("exact"))
    return frame


def to_csv(result: xr.Dataset | xr.DataArray | pd.DataFrame, path: Any) -> None:
    """Write one row for each cell of a probe grid or sweep; or, for one variable, a row for each of its values.

    Where values may be estimates, the column `exact` tells which are not.
    """
    frame = result if isinstance(result, pd.DataFrame) else to_frame(result)
    text = {name: values.map(_as_text) for name, values in frame.items() if not pd.api.types.is_numeric_dtype(values)}
    pd.DataFrame({**frame, **text}).rename(columns=_as_text).to_csv(path, index=False, encoding="utf-8")
