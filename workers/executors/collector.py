"""Pausing Python's garbage collector while a process of our own imports its libraries.

Importing torch and transformers makes about a million objects that all live until the end. Searching them for cycles
takes a fifth of the imports' time, and as long again at exit. Only the command line and our Ray actors call `pause`, so
nothing here touches a user's program.
"""

import gc

_usual_threshold = 0  # during a pause


def pause() -> None:
    """Not by `gc.disable`: if dask is imported while the collector is off, it later turns it off for good."""
    global _usual_threshold
    _usual_threshold = _usual_threshold or gc.get_threshold()[0]
    gc.set_threshold(0)


def resume() -> None:
    """End a pause, if there is one. What exists now is never searched again, so no model may be loaded yet."""
    global _usual_threshold
    if _usual_threshold:
        gc.freeze()
        gc.set_threshold(_usual_threshold)
        _usual_threshold = 0
