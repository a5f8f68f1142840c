"""Turns whatever goes wrong in a task into a report."""

from bdb import BdbQuit
from collections.abc import Callable

from fedkeel.api import _MissingMethod, _NoEvaluation
from fedkeel.collaborator.account import BudgetSpent
from fedkeel.collaborator.local_privacy import PolicyRefusal
from fedkeel.collaborator.process.ipc import Done
from fedkeel.collaborator.results import BadResult
from fedkeel.collaborator.state import DiskFull, StateLost
from fedkeel.debugging import post_mortem
from fedkeel.privacy.dp_sgd import UnfitLearner
from fedkeel.protocol.screening import screen
from fedkeel.protocol.tasks import Order, Outcome, Reason, Report
from fedkeel.tables.names import BadTable
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.trees import UnsavableState
from fedkeel.usercode import BadEntrypoint, ScriptFailed, describe_exception, users_traceback

_NO_TERMINAL = "it reached a breakpoint, but has no terminal; remove that, or use fedkeel run --debug SITE"


def guarded(order: Order, work: Callable[[], Done]) -> Done:
    try:
        return work()
    except (Exception, SystemExit) as error:
        return Done(screen(_report_of(order, error)))


def refusal(order: Order, why: str) -> Report:
    """The report of a site whose own policy forbids the task."""
    return Report(order, Outcome.REFUSED, reason=Reason.POLICY, message=f"{Reason.POLICY}: {why}")


def _report_of(order: Order, error: BaseException) -> Report:
    message = str(error)
    match error:
        case _NoEvaluation():
            return Report(order, Outcome.UNSUPPORTED, message=message)
        case BadResult() | BadTable() | TensorError() | UnsavableState() | _MissingMethod():
            return Report(order, Outcome.REFUSED, message=message)
        case PolicyRefusal() | UnfitLearner():
            return refusal(order, message)
        case BudgetSpent():
            return Report(order, Outcome.SPENT, message=message)
        case DiskFull():
            return Report(order, Outcome.ABORTED, reason=Reason.DISK_FULL, message=message)
        case StateLost():
            reason = Reason.STATE_LOST if error.can_be_reset else None
            return Report(
                order, Outcome.EXCEPTION, reason=reason, message=message, exception_type="StateLost"
            )
        case ScriptFailed():
            return Report(
                order,
                Outcome.EXCEPTION,
                message=message,
                exception_type=error.exception_type,
                traceback=error.traceback,
            )
        case BadEntrypoint():
            return Report(order, Outcome.EXCEPTION, message=message)
    post_mortem(error)
    return Report(
        order,
        Outcome.EXCEPTION,
        message=_NO_TERMINAL if isinstance(error, BdbQuit) else describe_exception(error),
        exception_type=type(error).__name__,
        traceback=users_traceback(error),
    )
