"""How a run ends."""

from dataclasses import dataclass

from fedkeel.rounds.phase import Failure


@dataclass(frozen=True)
class Ending:
    """The outcome of a run, as its status gives it."""

    succeeded: bool
    reason: str
    message: str
    traceback: str = ""
    """The traceback of the user's code in the aggregator, if that code made the run fail."""


def no_results(failure: Failure) -> Ending:
    report = next(iter(failure.reports.values()))
    message = f"No site succeeded in {report.order}; {who_failed(failure)}: {report.message}"
    return Ending(False, "NoResults", message)


def too_few_results(failure: Failure) -> Ending:
    """The ending for a phase that needed a least number of results."""
    if failure.needed == 1:
        return no_results(failure)
    report = next(iter(failure.reports.values()))
    left = failure.asked - len(failure.reports)
    message = (
        f"{failure.setting} is {failure.needed}, and in round {report.order.round} at most {left} of "
        f"{failure.asked} sites can still succeed; {who_failed(failure)}: {report.message}"
    )
    return Ending(False, "TooFewResults", message)


def who_failed(failure: Failure) -> str:
    """Return words such as "a and 2 more failed 3 attempts"."""
    first, *others = failure.reports
    who = f"{first} and {len(others)} more" if others else first
    return f"{who} failed {counted(failure.reports[first].order.attempt, 'attempt')}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
