"""The lock under which threads take turns with models.

A pass changes a model's modules while it runs, and loading one changes torch's own defaults. So whatever runs, loads
or inspects a model holds this lock.
"""

import os
import threading


class _ModelLock:
    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.lock = threading.RLock()

    def __enter__(self) -> None:
        self.lock.acquire()

    def __exit__(self, *_: object) -> None:
        self.lock.release()


MODEL_LOCK = _ModelLock()
# A fork waits its turn too, so that the child never inherits a model in the middle of a pass.
os.register_at_fork(before=MODEL_LOCK.__enter__, after_in_parent=MODEL_LOCK.__exit__, after_in_child=MODEL_LOCK.renew)
