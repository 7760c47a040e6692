"""Extract, probe and intervene on a language model's residual stream.

The public names are listed in `__init__.pyi`. They load on first use, so that `import streambank` is instant and
`sb.open` needs neither torch nor Ray.
"""

import logging
import sys

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


class _Messages(logging.Handler):
    """Plans and progress go to stderr, unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(self.format(record), file=sys.stderr)


_log = logging.getLogger("streambank")
_log.addHandler(_Messages())
_log.setLevel(_log.level or logging.INFO)
