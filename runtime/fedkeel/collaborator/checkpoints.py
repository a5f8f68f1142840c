"""Keeps a training task's place across the end of the site's process."""

import json
from collections.abc import Callable
from pathlib import Path

from fedkeel.protocol.tasks import Order
from fedkeel.storage.folder import Folder

_NAME = "interrupted/checkpoint"


class Checkpoints:
    """Saves and finds the checkpoint of one order. A task may run several training loops, one after another.

    The file's first line names the order and the loop, and only that very loop may go on from it. The attempt
    is part of the order, so a checkpoint that makes its task fail is used only once.
    """

    def __init__(
        self,
        folder: Path,
        order: Order,
        is_interrupted: Callable[[], bool],
        on_first_use: Callable[[], None],
        work: str = "",
    ) -> None:
        self._folder = Folder(folder)
        self._order = order
        self._work = work
        self._is_interrupted = is_interrupted
        self._on_first_use = on_first_use
        self._loops = 0
        self._saved = False

    def begin_loop(self) -> str | None:
        if not self._loops:
            self._on_first_use()
        self._loops += 1
        try:
            with self._folder.path(_NAME).open(encoding="utf-8") as file:
                return file.read() if file.readline() == self._heading() else None
        except (OSError, ValueError):
            return None

    def keep(self, write: Callable[[], str]) -> None:
        # Save only the first loop that is interrupted. The task's later loops stop at once, and must not
        # overwrite its checkpoint.
        if self._is_interrupted() and not self._saved:
            self._saved = True
            self.discard()
            self._folder.put(_NAME, lambda path: path.write_text(self._heading() + write(), encoding="utf-8"))

    def discard(self) -> None:
        for name in self._folder.names("interrupted"):
            self._folder.delete(name)

    def _heading(self) -> str:
        """Return the file's first line, which names the order and the loop.

        Its form is the first release's, so that a checkpoint from before an upgrade is still used.
        """
        order = self._order
        fields = {
            "kind": order.kind,
            "round": order.round,
            "attempt": order.attempt,
            "model_id": order.input.id if order.input else "",
            "seed": order.seed,
            "learning_rate": order.learning_rate,
            "state_round": order.state_round,
            "site_count": order.site_count,
            "score_tuned": order.score_tuned,
        }
        if self._work:
            fields["work"] = self._work
        return json.dumps([fields, self._loops]) + "\n"
