"""Starts the launcher's process, and shows what it sends.

The launcher reads its plan from standard input, and stops the run if anything follows, or if that pipe
closes. It writes lines of JSON, each a list: the name of a method of Screen and its arguments, and in the end
`ENDED` with the exit code and the tracebacks.
"""

import contextlib
import json
import pickle
import subprocess
import sys
import tempfile
from typing import IO, Any

from fedkeel.launcher.calling.results import RunFailed
from fedkeel.launcher.plan import Plan
from fedkeel.launcher.screens import Screen
from fedkeel.process import describe_exit

ENDED = "ended"
_IN_PYTHON_TERMS = {
    "add --fresh": "pass fresh=True",
    "add --workers N": "pass workers=N",
    "choose another --output": "choose another output",
    "The run that --fresh replaces": "The run that this one replaces",
    "the same command resumes": "the same call resumes",
    "or start a new run": "or start a new run with fresh=True",
    "--set ": "set ",
}
"""The launcher's advice, as it has to read for someone who has typed no command."""


def in_python_terms(text: str) -> str:
    for phrase, replacement in _IN_PYTHON_TERMS.items():
        text = text.replace(phrase, replacement)
    return text


def launch_apart(plan: Plan, screen: Screen) -> None:
    """Return once the run has succeeded, or raise RunFailed. Either way, its processes have ended."""
    with tempfile.TemporaryFile() as errors:
        launcher = _Launcher(screen, errors)
        try:
            launcher.send(pickle.dumps((plan, screen.shows_progress)))
            launcher.follow()
        finally:
            launcher.stop()
        if launcher.ending is None:
            errors.seek(0)
            last_words = errors.read().decode(errors="replace")
            raise RunFailed(
                f"The launcher {describe_exit(launcher.process.returncode)}\n{last_words}".strip()
            )
    code, tracebacks = launcher.ending
    if code:
        raise RunFailed(launcher.failure or "A signal has stopped the run", tracebacks)


class _Launcher:
    """The launcher's process, as its caller sees it."""

    def __init__(self, screen: Screen, errors: IO[bytes]) -> None:
        self._screen = screen
        self.failure = ""
        self.ending: list[Any] | None = None
        # In a session of its own, the launcher outlives a signal to the caller's whole group.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fedkeel.launcher.calling.launcher"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        )
        assert self.process.stdin
        assert self.process.stdout
        self._input = self.process.stdin
        self._output = self.process.stdout

    def send(self, content: bytes) -> None:
        # If the launcher has died, its exit code and its errors say more than a broken pipe.
        with contextlib.suppress(BrokenPipeError):
            self._input.write(content)
            self._input.flush()

    def follow(self) -> None:
        """Show what the launcher sends, until it exits."""
        for line in self._output:
            # An interrupt may have taken the start of a line.
            with contextlib.suppress(json.JSONDecodeError):
                name, *arguments = json.loads(line)
                if name == ENDED:
                    self.ending = arguments
                elif name == "fail":
                    self.failure = arguments[0].removeprefix("Error: ").removeprefix("Failed: ")
                else:
                    getattr(self._screen, name)(*arguments)
        self.process.wait()

    def stop(self) -> None:
        """Stop the run if it goes on, and wait until the launcher has ended."""
        with contextlib.suppress(BrokenPipeError), self._input:
            # Closing is not enough, because a process that the caller has forked holds the pipe open too.
            if self.process.poll() is None:
                self._input.write(b"\n")
        with self._output:
            while self.process.poll() is None:
                # The launcher needs some seconds at most, and an impatient user interrupts again meanwhile.
                with contextlib.suppress(KeyboardInterrupt):
                    self.follow()
        self._screen.end_progress()
