"""Writes a history as TensorBoard's scalars.

This module can be imported without the tensorboard package, which only `Events` needs.
"""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from fedkeel.reports.figures import Figure, figures_of
from fedkeel.status.history import HistoryLine

FOLDER = "tensorboard"
EVENT_FILES = "events.out.tfevents.*.fedkeel"


class NoPlace(Exception):
    """The event file cannot be created. The message names the folder."""


def has_events(run_folder: Path) -> bool:
    return any((run_folder / FOLDER).glob(EVENT_FILES))


class Events:
    """A run's event file. It replaces the earlier ones, so that a resumed run shows each round once."""

    def __init__(self, run_folder: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self.folder = run_folder / FOLDER
        try:
            self.folder.mkdir(exist_ok=True)
            for earlier in self.folder.glob(EVENT_FILES):
                earlier.unlink()
            # A running TensorBoard moves on only to a file whose name sorts later.
            file = (self.folder / EVENT_FILES.replace("*", f"{time.time():.6f}")).open("wb")
        except OSError as error:
            advice = "move that file away" if isinstance(error, FileExistsError) else "check its permissions"
            raise NoPlace(f"cannot write events to {self.folder} ({error.strerror}); {advice}") from None
        self._writer = RecordWriter(file)
        self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        self._next_round = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()

    def add(self, lines: Iterable[HistoryLine]) -> None:
        """Write an event for each line whose round has not been written yet."""
        from tensorboard.compat.proto.event_pb2 import Event

        for line in lines:
            if line.round < self._next_round:
                continue
            self._next_round = line.round + 1
            event = Event(wall_time=time.time(), step=line.round)
            for figure in figures_of(line):
                if figure.value is not None:
                    event.summary.value.add(tag=_tag(figure), simple_value=figure.value)
            self._writer.write(event.SerializeToString())
        self._writer.flush()


def _tag(figure: Figure) -> str:
    tag = f"{figure.task}/{figure.metric}"
    return f"sites/{figure.site}/{tag}" if figure.site else tag
