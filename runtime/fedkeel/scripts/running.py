"""One start of the user's command, as the site sees it."""

import contextlib
import os
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO

from fedkeel import limits
from fedkeel.debugging.folder import has_quit, is_in_use, wait_until_left
from fedkeel.process import describe_exit
from fedkeel.scripts.command import Command
from fedkeel.scripts.messages import NO_SITE_WAITS, SOCKET_VARIABLE, STAY_IN_LOOP, Channel, Message, unpack
from fedkeel.usercode import BadEntrypoint, ScriptFailed

_POLL_SECONDS = 0.05
_MAX_SOCKET_FOLDER_BYTES = 80
"""A socket's whole path has to fit in 104 bytes."""
_EXIT_SECONDS = 2
"""How long a command gets to exit by itself once its script has gone, and again once it has been told to."""


class RunningCommand:
    """The command's process, and the channel to the script in it."""

    def __init__(self, command: Command, folder: Path | None, greeting: Message) -> None:
        self._name = f"the command `{shlex.join(command.arguments):.200}`"
        self._greeting = greeting
        self._channel: Channel | None = None
        self._is_one_of_several = False
        self._last_errors = b""
        # Only this user can enter the folder, and so connect.
        has_room = len(os.fsencode(tempfile.gettempdir())) <= _MAX_SOCKET_FOLDER_BYTES
        self._socket_folder = tempfile.TemporaryDirectory(prefix="fedkeel-", dir=None if has_room else "/tmp")
        address = f"{self._socket_folder.name}/site"
        self._listener = socket.create_server(address, family=socket.AF_UNIX)
        try:
            self._process = subprocess.Popen(
                command.arguments,
                cwd=folder,
                env=command.environment | {SOCKET_VARIABLE: address},
                stderr=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,
            )
        except OSError as error:
            self._stop_listening()
            raise BadEntrypoint(
                f"{self._name} cannot be started: {error.strerror}; begin it with a program, and give each "
                "argument as an item of its own, as in [python, train.py]"
            ) from None
        self._copier = threading.Thread(
            target=self._copy_errors, args=[self._process.stderr, os.dup(2)], daemon=True
        )
        self._copier.start()

    def send(self, message: Message) -> None:
        if self._channel:
            self._channel.send(message)

    def receive(self) -> Message | None:
        """Return the script's next message, or None if none comes soon. Raise ScriptFailed if it has gone."""
        has_exited = self._process.poll() is not None
        source = self._channel.socket if self._channel else self._listener
        # Unlike select.select, this works with the high descriptors of a process that hosts many sites.
        waiting = select.poll()
        waiting.register(source, select.POLLIN)
        if not waiting.poll(_POLL_SECONDS * 1000):
            if has_exited:
                raise self._death()
            return None
        if self._channel is None:
            self._channel = Channel(self._listener.accept()[0])
            self._stop_listening()
            self._channel.send(self._greeting)
            return None
        content = self._channel.receive()
        if content is None:
            raise self._death()
        message = unpack(content)
        if message["type"] == "failed":
            traceback = message["traceback"] or self._last_words()
            raise ScriptFailed(message["message"], message["exception_type"], traceback)
        if message["type"] == "connected":
            self._is_one_of_several = message["ranks"] > 1
            return None
        return message

    def close(self, seconds: float) -> None:
        """End the script's loop, and give the code after it this long."""
        self.send({"type": "close"})
        try:
            if code := self._process.wait(seconds):
                print(f"After its last task, {self._name} {describe_exit(code)}", file=sys.stderr)
        except subprocess.TimeoutExpired:
            if is_in_use():
                wait_until_left()
                self.close(seconds)
                return
            print(
                f"Stopping {self._name}, which has not ended {seconds} s after its last task", file=sys.stderr
            )
        self.kill()

    def kill(self) -> None:
        # One rank may fail while another is in the debugger.
        wait_until_left()
        # SIGTERM comes first because torchrun then ends its ranks, which have sessions of their own.
        self._process.send_signal(signal.SIGTERM)
        self._wait_for_exit()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._stop_listening()
        if self._channel:
            self._channel.socket.close()
        self._copier.join(_EXIT_SECONDS)

    def _death(self) -> ScriptFailed:
        """Describe a script that has gone without a word. What it printed last stands in for a traceback."""
        code = self._wait_for_exit()
        self.kill()
        errors = self._last_errors.decode(errors="replace")
        # Lightning and mp.spawn kill the connected process when another of theirs fails to connect.
        if NO_SITE_WAITS in errors:
            return ScriptFailed(NO_SITE_WAITS, traceback=errors)
        if code is None or self._is_one_of_several:
            rank = f"rank 0 on {socket.gethostname()} of " if self._is_one_of_several else ""
            return ScriptFailed(f"{rank}{self._name} died; see the site's log", traceback=errors)
        what = f"{self._name} {describe_exit(code)}"
        if code == 0:
            advice = STAY_IN_LOOP if self._channel else "call fedkeel.connect, and loop over site.tasks()"
            return ScriptFailed(f"{what} while it had work; {advice}", traceback=errors)
        last_line = errors.rstrip().rpartition("\n")[2] if code > 0 else ""
        # torchrun ends its report with a rule.
        if any(map(str.isalpha, last_line)):
            what += f": {last_line}"
        return ScriptFailed(what, traceback=errors)

    def _last_words(self) -> str:
        """Return the end of what a failing group has printed, once torchrun has added its report."""
        self._wait_for_exit()
        return self._last_errors.decode(errors="replace")

    def _wait_for_exit(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        return self._process.returncode

    def _stop_listening(self) -> None:
        self._listener.close()
        self._socket_folder.cleanup()

    def _copy_errors(self, errors: IO[bytes], log_descriptor: int) -> None:
        """Pass the command's errors on to the log. Descriptor 2 may by now be another site's."""
        with errors, open(log_descriptor, "wb", buffering=0) as log:
            while chunk := errors.read(2**16):
                self._last_errors = (self._last_errors + chunk)[-limits.MAX_TRACEBACK_CHARS :]
                # Once the user has quit the debugger, torchrun's report of being stopped is only noise.
                if has_quit():
                    continue
                # A log that cannot be written must not block the script.
                with contextlib.suppress(OSError):
                    log.write(chunk)
