import gc
from functools import cache

import pytest
import tiny

import streambank as sb


def pytest_collection_finish():
    """Each change of model collects garbage, which need not search the libraries' own objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A model's folder or hub name, from its name in `tiny.CONFIGS` or `tiny.REAL`."""
    return cache(lambda name: tiny.REAL.get(name) or tiny.save_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def model(models):
    return models("llama")


@pytest.fixture(scope="session")
def extract(model):
    def call(out, rows=None, **options):
        options = {"template": tiny.TEMPLATE, "positions": tiny.POSITIONS, **options}
        return sb.extract(options.pop("model", model), rows or tiny.make_rows(200), out=out, **options)

    return call


@pytest.fixture(scope="session")
def store(extract, tmp_path_factory):
    """The path of a finished store of several jobs. Tests that change it take a copy."""
    path = tmp_path_factory.mktemp("store") / "acts.zarr"
    extract(path)
    return path


@pytest.fixture
def ds(store):
    return sb.open(store)
