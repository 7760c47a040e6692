"""What a job's inputs are, so that a stored result is resumed only for the same ones."""

import xarray as xr

from streambank.analysis.sites import stored_sites
from streambank.store.datasets import source_of
from streambank.store.files import files_at
from streambank.store.store import ShardWriter


def stores_behind(*datasets: xr.Dataset) -> list[ShardWriter]:
    """The stores that workers will read, for checking that they can see them."""
    sources = {
        source_of(data)
        for data in datasets
        if any(data[site].chunks for site in stored_sites(data)) and "streambank_format" in data.attrs
    }
    return [ShardWriter(files_at(source), "", {}) for source in sources if source]
