"""Adds up, from a run's history, the rounds that each site missed."""

from collections import Counter
from collections.abc import Iterable

from fedkeel.status.history import HistoryLine, Record, RecordedTask, SiteResult

MAX_LISTED = 20
_ANSWERED = ("ok", "unsupported", "spent")
_LATE = ("late", "aborted")
_MANY = 10
_WORDS: dict[RecordedTask, str] = {
    "train": "no update in {missed} of {asked} rounds",
    "answer": "no answer to {missed} of {asked} questions",
    "evaluate": "no score for {missed} of {asked} models",
}


class Absence(Record):
    """What one site has missed."""

    site: str
    details: str
    """How many updates, answers and scores it has missed, and why."""
    is_serious: bool
    """Whether it has missed ten tasks of one kind, or a tenth of those that it was given."""

    def __str__(self) -> str:
        return f"{self.site} {self.details}"


class Absences:
    """Counts what each site has missed.

    It takes the history a line at a time, and passes over a repeated line.
    """

    def __init__(self, history: Iterable[HistoryLine] = ()) -> None:
        self._asked: Counter[tuple[str, str]] = Counter()
        self._missed: Counter[tuple[str, str]] = Counter()
        self._last_failure: dict[str, str] = {}
        self._last_delay: dict[str, str] = {}
        self._newest_round = -1
        for line in history:
            self.add(line)

    def add(self, line: HistoryLine) -> None:
        if line.round <= self._newest_round:
            return
        self._newest_round = line.round
        for site, results in line.sites.items():
            # The last reason wins, and that for a missing update says more than that for a missing score.
            for task in reversed(_WORDS):
                if task in results:
                    self._count(site, task, results[task])

    def worst(self) -> list[Absence]:
        """The sites that missed the most come first. The last entry stands for any that are left out."""
        sites = sorted(self._last_failure.keys() | self._last_delay.keys())
        sites.sort(key=lambda site: -sum(self._missed[site, task] for task in _WORDS))
        found = [self._absence(site) for site in sites[:MAX_LISTED]]
        rest = sites[MAX_LISTED:]
        if len(rest) == 1:
            found.append(self._absence(rest[0]))
        elif rest:
            details = f"and {len(rest) - 1} more missed rounds too; history.jsonl has them all"
            found.append(Absence(site=rest[0], details=details, is_serious=any(map(self._is_serious, rest))))
        return found

    def _count(self, site: str, task: str, result: SiteResult) -> None:
        self._asked[site, task] += 1
        if result.outcome not in _ANSWERED:
            self._missed[site, task] += 1
            reasons = self._last_delay if result.outcome in _LATE else self._last_failure
            reasons[site] = result.message or result.outcome

    def _absence(self, site: str) -> Absence:
        first, *others = [
            words.format(missed=self._missed[site, task], asked=self._asked[site, task])
            for task, words in _WORDS.items()
            if self._missed[site, task]
        ]
        # A failure says more than being late does.
        reason = self._last_failure.get(site) or self._last_delay[site]
        details = f"gave {first}: {reason}" + "".join(f" (and {other})" for other in others)
        return Absence(site=site, details=details, is_serious=self._is_serious(site))

    def _is_serious(self, site: str) -> bool:
        for task in _WORDS:
            missed = self._missed[site, task]
            if missed >= _MANY or (missed and missed * _MANY >= self._asked[site, task]):
                return True
        return False
