"""Results as CSV."""

from typing import Any

import pandas as pd
import xarray as xr

DETAIL = {"trial", "fold", "shuffle", "choice", "step"}  # the dimensions within a cell; all others make the grid


def _as_text(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula; an apostrophe keeps it text."""
    return (
        f"'{value}"
        if isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
        else value
    )


def to_frame(result: xr.Dataset | xr.DataArray) -> pd.DataFrame:
    if isinstance(result, xr.DataArray):
        result = result.reset_coords(drop=True).to_dataset(name=result.name or "value")
    elif summary := [name for name, value in result.data_vars.items() if not DETAIL & set(value.dims)]:
        result = result[summary]
    return result.compute().to_dataframe().reset_index() if result.dims else result.expand_dims("row").to_dataframe()


def to_csv(result: xr.Dataset | xr.DataArray | pd.DataFrame, path: Any) -> None:
    """Write one row for each cell of a probe grid or sweep; or, for one variable, a row for each of its values."""
    frame = result if isinstance(result, pd.DataFrame) else to_frame(result)
    text = {name: values.map(_as_text) for name, values in frame.items() if not pd.api.types.is_numeric_dtype(values)}
    pd.DataFrame({**frame, **text}).rename(columns=_as_text).to_csv(path, index=False, encoding="utf-8")
