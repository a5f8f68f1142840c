"""Writes a history as TensorBoard's scalars. Only using it needs the tensorboard package."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from fedkeel.reports.figures import figures_of
from fedkeel.status.history import HistoryLine

FOLDER = "tensorboard"
EVENT_FILES = "events.out.tfevents.*.fedkeel"


class Events:
    """It starts the run's events anew, so that a resumed run has each round once."""

    def __init__(self, run_folder: Path) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.folder = run_folder / FOLDER
        self.folder.mkdir(exist_ok=True)
        for earlier in self.folder.glob(EVENT_FILES):
            earlier.unlink()
        self._writer = EventFileWriter(str(self.folder.absolute()), filename_suffix=Path(EVENT_FILES).suffix)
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
                self._writer.add_event(event)
        self._writer.flush()
