"""Adds up, from a run's history, the rounds that each site missed."""

from collections import Counter
from collections.abc import Iterable

from fedkeel.status.history import HistoryLine, Record

MAX_LISTED = 20
_ANSWERED = ("ok", "unsupported")
_LATE = ("late", "aborted")
_MANY = 10


class Absence(Record):
    """What one site has missed."""

    site: str
    details: str
    """How many updates and scores, and why."""
    is_serious: bool
    """Whether that is ten of either, or a tenth of those that the site was asked for."""

    def __str__(self) -> str:
        return f"{self.site} {self.details}"


class Absences:
    """Takes the history a line at a time. A line that it has had before is passed over."""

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
            for task in ("evaluate", "train"):
                if (result := results.get(task)) is None:
                    continue
                self._asked[site, task] += 1
                if result.outcome not in _ANSWERED:
                    self._missed[site, task] += 1
                    reasons = self._last_delay if result.outcome in _LATE else self._last_failure
                    reasons[site] = result.message or result.outcome

    def worst(self) -> list[Absence]:
        """The sites that missed the most come first. The last entry stands for any that are left out."""
        sites = sorted(self._last_failure.keys() | self._last_delay.keys())
        sites.sort(key=lambda site: -self._missed[site, "train"] - self._missed[site, "evaluate"])
        found = [self._absence(site) for site in sites[:MAX_LISTED]]
        rest = sites[MAX_LISTED:]
        if len(rest) == 1:
            found.append(self._absence(rest[0]))
        elif rest:
            details = f"and {len(rest) - 1} more missed rounds too; history.jsonl has them all"
            found.append(Absence(site=rest[0], details=details, is_serious=any(map(self._is_serious, rest))))
        return found

    def _absence(self, site: str) -> Absence:
        updates = f"no update in {self._missed[site, 'train']} of {self._asked[site, 'train']} rounds"
        scores = f"no score for {self._missed[site, 'evaluate']} of {self._asked[site, 'evaluate']} models"
        # A failure says more than being late does.
        reason = self._last_failure.get(site) or self._last_delay[site]
        details = f"gave {updates if self._missed[site, 'train'] else scores}: {reason}"
        if self._missed[site, "train"] and self._missed[site, "evaluate"]:
            details += f" (and {scores})"
        return Absence(site=site, details=details, is_serious=self._is_serious(site))

    def _is_serious(self, site: str) -> bool:
        counts = ((self._missed[site, task], self._asked[site, task]) for task in ("train", "evaluate"))
        return any(missed >= _MANY or missed * _MANY >= asked > 0 for missed, asked in counts)
