"""A study's folder, on a disk or in a bucket: its stores, tables and figures."""

import io
from typing import Any

from streambank.analysis.tables import to_csv
from streambank.store.files import Location, files_at
from streambank.store.store import Store

STORES = "stores"  # the subfolder in which a confidence study keeps its many stores


def is_finished(location: Location) -> bool:
    store = Store.find(location)
    return store is not None and store.finished


class Outputs:
    def __init__(self, location: Location) -> None:
        self.files = files_at(location)
        self.url = self.files.url

    def path(self, name: str) -> str:
        return f"{self.url}/{name}"

    def store(self, name: str) -> str:
        return self.path(f"{STORES}/{name}.zarr")

    def write(self, name: str, data: bytes) -> None:
        self.files.write(name, [data], replace=True, scratch=".")

    def table(self, name: str, result: Any) -> None:
        to_csv(result, buffer := io.BytesIO())
        self.write(name, buffer.getvalue())

    def figure(self, name: str, figure: Any) -> bytes:
        figure.write(buffer := io.BytesIO(), format="png")
        self.write(name, buffer.getvalue())
        return buffer.getvalue()
