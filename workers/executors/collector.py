"""Pausing Python's garbage collector while a process of our own imports its libraries.

Importing torch and transformers makes about a million objects that all live until the end. Searching them for cycles
takes a fifth of the imports' time, and as long again at exit. Only the command line and our Ray actors call `pause`, so
nothing here touches a user's program.
"""

import gc

_is_paused = False


def pause() -> None:
    global _is_paused
    _is_paused = True
    gc.disable()


def resume() -> None:
    """End a pause, if there is one. What exists now is never searched again, so no model may be loaded yet."""
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.freeze()
        gc.enable()
