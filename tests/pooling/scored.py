"""Takes results the way of a real report: checked at the site, over the wire, and screened."""

from fedkeel import Result
from fedkeel.collaborator.results import to_report
from fedkeel.protocol.screening import screen
from fedkeel.protocol.tasks import Kind, Order
from fedkeel.rounds.scoring import with_scores
from fedkeel.status.history import HistoryLine
from fedkeel.transport import messages

ORDER = Order(Kind.EVALUATE, 0)


def sent(weight=1, **metrics):
    report = to_report(ORDER, Result(weight=weight, metrics=metrics), is_aborted=False)
    return screen(messages.read_report(messages.write_report(report)))


def line_of(*reports):
    """The history line of sites a, b, c and so on."""
    return with_scores(HistoryLine(round=0), dict(zip("abcdefghij", reports, strict=False)), bytes_down=0)
