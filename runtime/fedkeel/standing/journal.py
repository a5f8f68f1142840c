"""Writes each new offer and each change of a verdict into the audit log, and says it in the site's output."""

import logging

from fedkeel.consortium.messages import Verdict
from fedkeel.consortium.offers import Offer
from fedkeel.standing.audit import AuditLog
from fedkeel.standing.judging import Case

log = logging.getLogger(__name__)


class Journal:
    """Remembers what it has logged. After a restart it logs the open offers and their verdicts once more."""

    def __init__(self) -> None:
        self._offers: dict[str, Offer] = {}
        self._verdicts: dict[str, tuple[str, Verdict, str]] = {}

    def note(self, audit_log: AuditLog, cases: list[Case]) -> None:
        """Log what has changed. After an OSError, the next call logs what is left."""
        for case in cases:
            self._note_offer(audit_log, case.offer)
            self._note_verdict(audit_log, case)
        for name in self._offers.keys() - {case.offer.federation for case in cases}:
            audit_log.write("withdrawn", self._offers[name], {})
            log.info("The run %s is no longer offered", name)
            del self._offers[name]
            self._verdicts.pop(name, None)

    def _note_offer(self, audit_log: AuditLog, offer: Offer) -> None:
        known = self._offers.get(offer.federation)
        if known and known.digest == offer.digest:
            return
        shown = {"terms", "course", "abandon_round"}
        audit_log.write("offered", offer, offer.model_dump(by_alias=True, include=shown, exclude_none=True))
        self._offers[offer.federation] = offer

    def _note_verdict(self, audit_log: AuditLog, case: Case) -> None:
        name = case.offer.federation
        verdict = (case.offer.digest, case.verdict, case.by)
        if self._verdicts.get(name) == verdict:
            return
        details = {"decision": case.verdict, "by": case.by, "reason": case.reason}
        audit_log.write("answered", case.offer, {key: value for key, value in details.items() if value})
        self._verdicts[name] = verdict
        if case.verdict is Verdict.PENDING:
            log.info("The run %s waits for a decision; read it with `fedkeel site list %s`", name, name)
        else:
            reason = f": {case.reason}" if case.reason else ""
            log.info("The run %s is %s by %s%s", name, case.verdict.lower(), case.by, reason)
