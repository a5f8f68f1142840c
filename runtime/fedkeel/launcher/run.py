"""Plays the operator's part on one machine: starts the processes, follows the run, ends them."""

import asyncio
import contextlib
import os
import signal
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from fedkeel.launcher.debugger import LentTerminal, waiting_for_every_site
from fedkeel.launcher.display import Display
from fedkeel.launcher.fresh import FAILED_LOGS, CannotReplace, OldRun
from fedkeel.launcher.plan import Plan
from fedkeel.launcher.printed import Printed
from fedkeel.launcher.supervisor import KeepsDying, supervise
from fedkeel.launcher.workers import TooFewFiles
from fedkeel.launcher.workspace import LaunchError, Workspace, open_workspace
from fedkeel.process import first_finished
from fedkeel.reports.tensorboard import Events, NoPlace
from fedkeel.rounds.endings import counted
from fedkeel.spec.parties import one_machine_warning
from fedkeel.status.live import FINAL_PHASES, FROZEN_FIELD_CHANGED
from fedkeel.storage.results import note_failure
from fedkeel.transport.channels import CallFailed
from fedkeel.transport.observer import Observer

_RETRY_SECONDS = 0.2
_HOUSEKEEPING_SECONDS = 5
_CLOSE_GRACE_SECONDS = 5


def launch(plan: Plan, display: Display) -> int:
    """Run the federation until it ends or is stopped, and return the command's exit code."""
    if plan.debug:
        if not os.isatty(0):
            display.warn_once("--debug finds no terminal. If the debugger's input ends, that stops the run.")
        plan = replace(plan, federation=waiting_for_every_site(plan.federation, display.warn_once))
    try:
        with open_workspace(plan, display.warn) as workspace:
            try:
                signal_number = _start_and_follow(plan, workspace, display)
            except (LaunchError, NoPlace, OSError):
                _put_back(workspace.old_run, display, plan.output)
                raise
            return _conclude(signal_number, workspace.old_run, display, plan.output)
    except (LaunchError, CannotReplace, NoPlace, TooFewFiles) as error:
        display.fail(f"Error: {error}")
        return 1
    except OSError as error:
        display.fail(f"Error: cannot start the run's processes: {error}")
        return 1


def _start_and_follow(plan: Plan, workspace: Workspace, display: Display) -> int | None:
    """Start the processes and follow the run. Return the number of the signal that stopped it, if one did."""
    terminal = workspace.terminal
    display.screen = terminal or display.screen
    with display, contextlib.ExitStack() as stack:
        printed = Printed(
            plan.output / "logs", workspace.local_sites if plan.logs else [], display.screen.quote
        )
        stack.callback(printed.show_new, has_ended=True)
        if terminal:
            stack.callback(terminal.take_back)
        if plan.tensorboard:
            display.on_history = stack.enter_context(Events(plan.output)).add
        if plan.workers is None and workspace.sites_per_process > 1:
            workers = counted(len(workspace.sites), "worker")
            display.say(f"The sites take turns in {workers}. To choose another number, add --workers N.")
        if workspace.sites_per_process > 1 and plan.federation.spec.participation.may_close_early:
            display.warn("Sites in one worker take turns, so the same ones may be late in every round.")
        if warning := one_machine_warning(plan.federation.spec.collaborators):
            display.warn_once(warning)
        activities = [_until_signalled(terminal), _run(workspace, display, plan.output, printed)]
        if terminal:
            activities.append(_until_quit(terminal))
        if plan.logs:
            activities.append(printed.follow())
        return asyncio.run(first_finished(*activities))


def _conclude(signal_number: int | None, old_run: OldRun, display: Display, output: Path) -> int:
    """Say how the run ended, undo a `--fresh` that failed, and return the exit code."""
    if signal_number or not display.status:
        display.warn("Stopped. Every completed round is saved, and the same command resumes the run.")
        if old_run.aside.exists():
            display.warn(f"The run that --fresh replaces stays in {old_run.aside} until a round is complete.")
        return 128 + (signal_number or signal.SIGINT)
    display.summarize(display.status)
    if display.status.phase == "Succeeded":
        return 0
    if display.status.reason == FROZEN_FIELD_CHANGED:
        return 2
    if not _put_back(old_run, display, output):
        display.warn(f"Logs are in {output / 'logs'}")
    return 1


def _put_back(old_run: OldRun, display: Display, output: Path) -> bool:
    """Put back the run that `--fresh` set aside and say so. Return whether there was one."""
    is_back = old_run.put_back()
    if is_back:
        display.warn(
            f"The new run completed no round, so the one before is back in {output}. "
            f"The new one's logs are in {output / FAILED_LOGS}"
        )
    return is_back


async def _until_signalled(terminal: LentTerminal | None) -> int | None:
    numbers: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            asyncio.get_running_loop().add_signal_handler(number, numbers.put_nowait, number)
    while True:
        received = await numbers.get()
        if not (received == signal.SIGINT and terminal and terminal.pass_interrupt()):
            return received


async def _until_quit(terminal: LentTerminal) -> int | None:
    """Wait for the user to quit the debugger, which stops the run as Ctrl-C does."""
    await terminal.until_quit()
    return signal.SIGINT


async def _run(workspace: Workspace, display: Display, output: Path, printed: Printed) -> int | None:
    terminal = workspace.terminal
    observer = Observer(workspace.address, workspace.certificates.observer)
    aggregator = asyncio.create_task(supervise(workspace.aggregator, display))
    sites = [asyncio.create_task(supervise(command, display)) for command in workspace.sites]
    try:
        await first_finished(
            _follow(observer, display, output, workspace.old_run, printed),
            _raise_first_error([aggregator, *sites]),
            _do_housekeeping(workspace, display),
        )
        # Connected sites have been told to stop, and are closing their learners.
        close_seconds = _CLOSE_GRACE_SECONDS + workspace.script_close_seconds
        while sites:
            await asyncio.wait(sites, timeout=close_seconds * workspace.sites_per_process)
            if not (terminal and terminal.is_in_use()):
                break
        with contextlib.suppress(CallFailed):
            await observer.release()
            await aggregator
    except KeepsDying as error:
        _record_failure(output, error.summary)
        raise
    finally:
        if terminal:
            terminal.allow_ending()
        for task in (aggregator, *sites):
            task.cancel()
        await asyncio.gather(aggregator, *sites, return_exceptions=True)
    return None


async def _follow(
    observer: Observer, display: Display, output: Path, old_run: OldRun, printed: Printed
) -> None:
    """Show each status that the aggregator sends, and return once the run has ended."""
    while True:
        with contextlib.suppress(CallFailed):
            async for status in observer.watch():
                is_first_or_last = display.status is None or status.phase in FINAL_PHASES
                if is_first_or_last or (display.status and display.status.round != status.round):
                    # What the learners printed in a round belongs above that round's line.
                    printed.show_new()
                display.update(status)
                if status.round or status.phase == "Succeeded":
                    old_run.discard()
                # A refused edit leaves the stored run as it was.
                if is_first_or_last and status.reason != FROZEN_FIELD_CHANGED:
                    _record_failure(output, status.message if status.phase == "Failed" else None)
                if status.phase in FINAL_PHASES:
                    return
        await asyncio.sleep(_RETRY_SECONDS)


def _record_failure(output: Path, failure: str | None) -> None:
    """Write the run's failure to its folder. With None, remove the record of an earlier failure."""
    # The disk may be full. The user still sees the failure on the terminal.
    with contextlib.suppress(OSError):
        note_failure(output, failure)


async def _raise_first_error(tasks: list[asyncio.Task[None]]) -> None:
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    for task in done:
        task.result()


async def _do_housekeeping(workspace: Workspace, display: Display) -> None:
    while True:
        await asyncio.sleep(_HOUSEKEEPING_SECONDS)
        display.break_silence()
        try:
            workspace.certificates.issue_if_due(datetime.now(UTC))
        except OSError as error:
            display.warn_once(f"Cannot replace the processes' certificates, and will try again: {error}")
