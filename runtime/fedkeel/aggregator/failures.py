"""Turns the errors that the aggregator cannot wait out into the run's ending."""

from fedkeel.aggregation.custom import RuleFailed
from fedkeel.aggregation.masked import MasksDidNotCancel
from fedkeel.aggregation.sum import CannotAdd
from fedkeel.limits import MAX_MESSAGE_CHARS, MAX_TRACEBACK_CHARS
from fedkeel.rounds.endings import Ending
from fedkeel.storage.records import StorageError
from fedkeel.storage.sources import SourceError
from fedkeel.text import printable
from fedkeel.usercode import UserCodeFailed

_ENDINGS: dict[type[Exception], tuple[str, str]] = {
    RuleFailed: ("AggregationFailed", "The aggregation rule failed"),
    UserCodeFailed: ("WorkflowFailed", "The workflow failed"),
    CannotAdd: ("SumsDoNotAdd", "The sites' sums cannot be added"),
    MasksDidNotCancel: ("MasksDidNotCancel", "The sites' masks did not cancel"),
    SourceError: ("NoInitialModel", "spec.initialModel.url cannot be used"),
    StorageError: ("StorageFailed", "The aggregator cannot use its storage"),
    OSError: ("StorageFailed", "The aggregator cannot use its storage"),
}
"""By kind of error, the reason and the start of the message. The first kind that fits is taken."""

FATAL_ERRORS = tuple(_ENDINGS)


def ending_for(error: Exception) -> Ending:
    reason, opening = next(words for kind, words in _ENDINGS.items() if isinstance(error, kind))
    message = printable(f"{opening}: {error}"[:MAX_MESSAGE_CHARS])
    traceback = error.traceback if isinstance(error, UserCodeFailed) else ""
    return Ending(False, reason, message, printable(traceback[-MAX_TRACEBACK_CHARS:]))
