"""Sets up the standard streams of the learners' process."""

import contextlib
import io
import os
import sys
from pathlib import Path
from typing import Any, TextIO

from fedkeel.debugging.folder import DebugFolder
from fedkeel.logs import PRINTED_VARIABLE, printed_file
from fedkeel.storage.folder import is_disk_full


class _Log(io.FileIO):
    """A standard stream that drops output when the disk is full, rather than failing the learner's task."""

    def write(self, content: Any, /) -> int:
        try:
            return super().write(content)
        except OSError as error:
            if not is_disk_full(error):
                raise
            return len(content)


def _as_log(stream: TextIO) -> TextIO:
    file = _Log(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(file, stream.encoding, stream.errors, write_through=True)


def set_up() -> None:
    sys.stdout = _as_log(sys.stdout)
    sys.stderr = _as_log(sys.stderr)
    if DebugFolder.of_this_process():
        import pdb

        from fedkeel.debugging.prompt import set_trace

        # The older spelling of breakpoint() has to keep the run's lines off its prompt too.
        pdb.set_trace = set_trace


def switch_to(site: str) -> None:
    """Under `--logs`, send standard output and error to this site's own file.

    The descriptors are replaced, so that this covers C libraries and the processes that the learner starts.
    """
    folder = os.environ.get(PRINTED_VARIABLE)
    if not folder:
        return
    # The disk may be full, which must not fail the task.
    with contextlib.suppress(OSError), printed_file(Path(folder), site).open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
