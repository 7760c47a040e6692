"""Extract, probe and intervene on a language model's residual stream.

Names load on first use, so that `import streambank` is instant and `sb.open` needs neither torch nor Ray.
"""

import logging
import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

# In a checkout, `store`, `workers` and `analysis` stand beside this folder.
_checkout = os.path.dirname(os.path.dirname(__file__))
if not os.path.isdir(os.path.join(os.path.dirname(__file__), "store")):
    __path__.append(_checkout)

if TYPE_CHECKING:
    from .analyses import fit_probe, mean_activations, probe, span_means, steering_vectors
    from .analysis.calibration import calibration
    from .analysis.fitted import Probe
    from .analysis.metrics import metrics, trial_metrics
    from .analysis.plots import plot
    from .analysis.tables import to_csv
    from .cluster import dask_on_ray, release
    from .confidence.study import confidence_study
    from .donors import match_donors
    from .edits import Knockout, Replace, Restore, Steer
    from .errors import DamagedStoreError, StreambankError, UnfitTargetError, UnsupportedModelError
    from .extraction import extract
    from .generation import generate
    from .labels import add_labels
    from .live_steering import steering
    from .rows import read_rows
    from .store.datasets import open_store as open
    from .store.padded import tokens
    from .sweeps import sweep
    from .torch_data import TokenDataset
    from .trials import tokenize
    from .vector_files import load_vectors, save_vectors
    from .verification import verify

_HOMES = {
    "analyses": "fit_probe mean_activations probe span_means steering_vectors",
    "analysis.calibration": "calibration",
    "analysis.fitted": "Probe",
    "analysis.metrics": "metrics trial_metrics",
    "analysis.plots": "plot",
    "analysis.tables": "to_csv",
    "cluster": "dask_on_ray release",
    "confidence.study": "confidence_study",
    "donors": "match_donors",
    "edits": "Knockout Replace Restore Steer",
    "errors": "DamagedStoreError StreambankError UnfitTargetError UnsupportedModelError",
    "extraction": "extract",
    "generation": "generate",
    "labels": "add_labels",
    "trials": "tokenize",
    "rows": "read_rows",
    "vector_files": "load_vectors save_vectors",
    "live_steering": "steering",
    "store.datasets": "open",
    "store.padded": "tokens",
    "sweeps": "sweep",
    "torch_data": "TokenDataset",
    "verification": "verify",
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'streambank' has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), "open_store" if name == "open" else name)


def __dir__() -> list[str]:
    return __all__


class _Messages(logging.Handler):
    """Plans and progress go to stderr, unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(self.format(record), file=sys.stderr)


_log = logging.getLogger("streambank")
_log.addHandler(_Messages())
_log.setLevel(_log.level or logging.INFO)
