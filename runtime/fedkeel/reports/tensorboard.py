"""Writes a history as TensorBoard's scalars. Only using it needs the tensorboard package."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from fedkeel.reports.figures import figures_of
from fedkeel.status.history import HistoryLine

FOLDER = "tensorboard"
EVENT_FILES = "events.out.tfevents.*.fedkeel"


class NoPlace(Exception):
    """The message names the folder."""


def has_events(run_folder: Path) -> bool:
    return any((run_folder / FOLDER).glob(EVENT_FILES))


class Events:
    """It starts the run's events anew, so that a resumed run has each round once."""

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
            advice = "move that file away" if isinstance(error, FileExistsError) else "see to its permissions"
            raise NoPlace(f"cannot write events to {self.folder} ({error.strerror}); {advice}") from None
        self._writer = RecordWriter(file)
        self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        self._next_round = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()

    def add(self, lines: Iterable[HistoryLine]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        for line in lines:
            if line.round >= self._next_round:
                event, self._next_round = Event(wall_time=time.time(), step=line.round), line.round + 1
                for figure in figures_of(line):
                    if figure.value is not None:
                        tag = f"{figure.task}/{figure.metric}"
                        event.summary.value.add(
                            tag=f"sites/{figure.site}/{tag}" if figure.site else tag,
                            simple_value=figure.value,
                        )
                self._writer.write(event.SerializeToString())
        self._writer.flush()
