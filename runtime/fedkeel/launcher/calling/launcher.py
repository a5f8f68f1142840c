"""The launcher's process under `fedkeel.run`. `relay.py` is its other end, and has the protocol."""

import contextlib
import json
import os
import pickle
import signal
import sys
import threading

from fedkeel.launcher.calling.relay import ENDED, in_python_terms
from fedkeel.launcher.display import Display
from fedkeel.launcher.run import launch
from fedkeel.launcher.screens import Screen


class _CallersScreen(Screen):
    """Sends all that is to be shown to the caller."""

    def __init__(self, shows_progress: bool) -> None:
        super().__init__()
        self.shows_progress = shows_progress

    def write(self, text: str, style: str | None, is_error: bool) -> None:
        _send("write", in_python_terms(text), style, is_error)

    def quote(self, text: str) -> None:
        _send("quote", text)

    def fail(self, text: str) -> None:
        _send("fail", in_python_terms(text))

    def show_progress(self, done: int, total: int | None, message: str) -> None:
        _send("show_progress", done, total, message)

    def end_progress(self) -> None:
        _send("end_progress")


def _send(*message: object) -> None:
    # A caller that has been killed reads nothing, and the run's processes still have to be ended.
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.write(f"{json.dumps(message)}\n")
        sys.stdout.flush()


def _interrupt_when_told() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGINT)


def main() -> None:
    # A caller that ignores or blocks SIGINT has passed that on.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    plan, shows_progress = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_interrupt_when_told, daemon=True).start()
    display = Display(plan.federation, plan.output, screen=_CallersScreen(shows_progress))
    code = launch(plan, display)
    _send(ENDED, code, display.status.tracebacks if display.status else {})


if __name__ == "__main__":
    main()
