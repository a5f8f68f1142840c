"""How code in a learner's process tells the user of something that does not stop the task.

In a run, a notice goes to the site's log and travels with the site's reports into the run's status. So it
has to be the same text each time, and must quote none of the site's data. Outside a run it is a warning.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_collecting: list[list[str]] = []
"""The lists of the `collected_in` blocks that are open, innermost last."""


def give(text: str) -> None:
    """Log and collect a notice once. Outside `collected_in`, issue it as a Python warning."""
    if not _collecting:
        warnings.warn(text, stacklevel=2)
    elif text not in _collecting[-1]:
        _collecting[-1].append(text)
        print(f"Warning: {text}", file=sys.stderr)


@contextmanager
def collected_in(notices: list[str]) -> Iterator[None]:
    """Add the notices that are given inside the block to `notices`."""
    _collecting.append(notices)
    try:
        yield
    finally:
        _collecting.pop()
