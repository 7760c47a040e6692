"""A sweep's effects, set against those of its label-shuffled vectors."""

import numpy as np
import xarray as xr

EFFECTS = ("_change", "change_rate", "_recovery")  # the endings of metrics that are 0 if the edit does nothing
SUFFIXES = ("_control_min", "_control_max", "_p_value", "_p_corrected")
TIE = 1e-9  # effects this close are equal


def control_dim(result: xr.Dataset) -> str | None:
    """The dimension of the cells along which `control` marks some as controls, and others as real."""
    marks = result.coords.get("control")
    if marks is None or marks.ndim != 1 or marks.dims == ("trial",) or marks.all() or not marks.any():
        return None
    return str(marks.dims[0])


def against_controls(name: str, values: xr.Variable, marks: xr.Variable) -> dict[str, xr.Variable]:
    """The controls' range of a metric; and for an effect, two-sided p-values, which are NaN at the controls."""
    dim = str(marks.dims[0])
    controls = values.isel({dim: np.flatnonzero(marks.values)})
    found = {
        f"{name}_control_min": controls.reduce(np.fmin.reduce, dim),
        f"{name}_control_max": controls.reduce(np.fmax.reduce, dim),
    }
    if name.endswith(EFFECTS):
        rivals = xr.Variable(["rival" if each == dim else each for each in values.dims], abs(controls.values))
        largest = rivals.reduce(np.fmax.reduce, [each for each in rivals.dims if each != "rival"])  # over the grid
        for suffix, sizes in (("_p_value", rivals), ("_p_corrected", largest)):
            as_large = (sizes >= abs(values) - TIE).sum("rival")
            share = (1 + as_large) / (1 + sizes.notnull().sum("rival"))
            found[name + suffix] = share.where(values.notnull() & (marks == 0)).transpose(*values.dims)
    return found
