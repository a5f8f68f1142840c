"""What a site agrees to, and what it lets out. Everything that it reports passes through here."""

import asyncio
import hashlib
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedkeel.collaborator import privacy_terms
from fedkeel.collaborator.process.ipc import MaskingTerms
from fedkeel.collaborator.sent_log import SENT_LOG, append_line, describe_sent
from fedkeel.collaborator.state import STATE_LOST_ADVICE
from fedkeel.pooling.parts import Part
from fedkeel.protocol.tasks import Kind, Order, Outcome, Reason, Report, Software
from fedkeel.spec.site_file import SiteFile
from fedkeel.spec.site_settings import MaskingSettings
from fedkeel.spec.statistics import Statistics
from fedkeel.transport.chunks import Parcel
from fedkeel.transport.messages import Welcome

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5


class SitePolicy:
    """The policy of a site that the coordinator runs itself. It allows everything."""

    give_up_after_seconds: float | None = None
    """How long the site waits for an aggregator that it cannot reach. None is for ever."""

    def refusal_reason(self, welcome: Welcome) -> str | None:
        """Return why the site refuses every task under these settings, or None if it accepts them."""
        return None

    def objection_to(self, order: Order) -> str | None:
        """Return why the site refuses this one task, or None if it does the task."""
        return None

    def adapt(self, welcome: Welcome) -> Welcome:
        """Return the settings that the site works by."""
        return welcome

    def masking_terms(self, welcome: Welcome) -> MaskingTerms | None:
        """Return the terms of secure aggregation for a Welcome that has not been adapted."""
        if welcome.settings.secure_aggregation is None:
            return None
        # locallyTuned may be edited while a task runs, and changes no update.
        shared = {"seed": welcome.seed, **_lasting_settings(welcome)}
        shared.pop("locallyTuned", None)
        return MaskingTerms(shared_settings=json.dumps(shared, sort_keys=True))

    async def prepare_to_send(self, report: Report, tensors: Parcel | None, cohort_json: str = "") -> Report:
        """Return the report in the form in which it may leave. Masked tensors come with their cohort."""
        return report


class ExternalSitePolicy(SitePolicy):
    """The policy in an external site's site.yaml. It also keeps the log of everything that was sent."""

    def __init__(self, file: SiteFile, state_dir: Path, signing_key: Path | None = None) -> None:
        self.give_up_after_seconds = file.give_up_after_seconds
        self.saved_models: set[str] = set()
        """Which of GLOBAL_BEST and GLOBAL_LAST this process has saved."""
        self._file = file
        self._signing_key = signing_key
        self.log_file = state_dir / SENT_LOG
        self._withheld: set[str] = set()
        """The pooled metrics of which the site has said that `minCount` keeps them back."""

    def refusal_reason(self, welcome: Welcome) -> str | None:
        if reason := self._objection_to_masking(welcome.settings.secure_aggregation):
            return reason
        pinned = self._file.settings_digest
        found = settings_digest(welcome)
        if pinned and pinned != found:
            return f"the federation's settings have the digest {found}, and this site has agreed to {pinned}"
        if reason := privacy_terms.objection(self._file.privacy, welcome.settings):
            return reason
        if welcome.settings.statistics and not pinned and (keys := self._chosen_by_the_federation(welcome)):
            return (
                f"the federation's config sets {' and '.join(keys)}, and so chooses what this site reads; "
                "set that in the config of site.yaml, with null for none, or agree to it with settingsDigest"
            )
        if welcome.settings.trees:
            return self._reason_to_grow_no_trees(welcome.settings.statistics or Statistics())
        return None

    def _objection_to_masking(self, offered: MaskingSettings | None) -> str | None:
        required = self._file.secure_aggregation
        if required is None:
            return None
        if offered is None:
            return (
                "this site requires spec.secureAggregation, and the federation masks nothing; "
                "start a new run with secureAggregation: {}, or remove that section from site.yaml"
            )
        # Working on would delete the earlier pledge and state, which the site needs once its owner agrees.
        round = offered.abandon_round
        if required.peers and round and round not in required.abandon_round:
            return (
                f"the federation gives up round {round}, and a site that pins peers has to agree; "
                f"add {round} to secureAggregation.abandonRound in site.yaml, and join again"
            )
        return self._file.missing_digest()

    def _chosen_by_the_federation(self, welcome: Welcome) -> list[str]:
        """Return the reader's settings by which the federation could get at data that is not offered."""
        keys = ["file", "testFile"]
        if self._file.columns is not None:
            keys += ["header", "rename"]
        return [key for key in keys if welcome.config.get(key) is not None and key not in self._file.config]

    def _reason_to_grow_no_trees(self, statistics: Statistics) -> str | None:
        min_count = self._file.min_count
        if min_count is None:
            return None
        if not self._file.allow_gradient_histograms:
            return (
                "site.yaml has a minCount, and the histograms that trees grow from have smaller counts; "
                "to send them all the same, add allowGradientHistograms: true to site.yaml"
            )
        if statistics.min_count < min_count:
            return f"this site needs leaves of at least {min_count} rows; raise spec.statistics.minCount"
        return None

    def adapt(self, welcome: Welcome) -> Welcome:
        settings = privacy_terms.applied(self._file.privacy, welcome.settings)
        if settings.statistics:
            min_count = max(settings.statistics.min_count, self._file.min_count or 1)
            statistics = settings.statistics.model_copy(update={"min_count": min_count})
            own_limits = {"statistics": statistics, "allowed_columns": self._file.columns}
            settings = settings.model_copy(update=own_limits)
        return replace(welcome, config=welcome.config | self._file.config, settings=settings)

    def masking_terms(self, welcome: Welcome) -> MaskingTerms | None:
        terms = super().masking_terms(welcome)
        return terms and replace(terms, own=self._file.secure_aggregation, signing_key=self._signing_key)

    async def prepare_to_send(self, report: Report, tensors: Parcel | None, cohort_json: str = "") -> Report:
        """Trim the report, and log it before it is sent.

        The log may therefore list a report that never arrived, but it never lacks one that did.
        """
        report = self._trimmed(report)
        order = report.order
        if order.kind is Kind.KEEP and order.input and report.outcome is Outcome.OK:
            self.saved_models.add(order.input.owner)
        entry = await asyncio.to_thread(describe_sent, report, tensors, cohort_json)
        while True:
            try:
                await asyncio.to_thread(self.record, entry)
            except OSError as error:
                log.warning("Nothing is sent while %s cannot be written: %s", self.log_file, error.strerror)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                return report

    def record(self, entry: dict[str, Any]) -> None:
        """Write down durably what is about to be sent."""
        append_line(self.log_file, entry)

    def _trimmed(self, report: Report) -> Report:
        tuned = self._trimmed(report.tuned) if report.tuned else None
        return replace(
            report,
            metrics={name: value for name, value in report.metrics.items() if self._may_leave(name)},
            pooled={name: part for name, part in report.pooled.items() if self._part_may_leave(name, part)},
            not_finite=tuple(filter(self._may_leave, report.not_finite)),
            message=_without_details(report),
            traceback="",
            notices=(),
            software=Software(code=report.software.code),
            tuned=tuned,
        )

    def _may_leave(self, metric: str) -> bool:
        return self._file.metrics is None or metric in self._file.metrics

    def _part_may_leave(self, name: str, part: Part) -> bool:
        """Under a `minCount`, counts that may be smaller leave only if site.yaml names their metric."""
        if self._file.min_count is None or not part.counts_rows or name in (self._file.metrics or ()):
            return self._may_leave(name)
        if name not in self._withheld:
            self._withheld.add(name)
            log.warning(
                "The metric %r stays on this site, because its counts may be below the minCount of "
                "site.yaml; to send them all the same, list it there under metrics, with the others that "
                "may leave",
                name,
            )
        return False


def agreed_settings(welcome: Welcome) -> dict[str, Any]:
    """Everything that a site is told except its tasks.

    Defaults are left out, so that an upgrade keeps the digest.
    """
    return {
        "index": welcome.index,
        "count": welcome.count,
        "seed": welcome.seed,
        "config": welcome.config,
        **_lasting_settings(welcome),
    }


def _lasting_settings(welcome: Welcome) -> dict[str, Any]:
    """Return the settings without `abandonRound`, which a site that pins takes from its own site.yaml."""
    left_out = {"secure_aggregation": {"abandon_round"}}
    return welcome.settings.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=left_out)


def settings_digest(welcome: Welcome) -> str:
    text = json.dumps(agreed_settings(welcome), sort_keys=True)
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def _without_details(report: Report) -> str:
    """Return the message that may leave. A learner's own text never does, because it may quote the data."""
    match report.reason:
        case Reason.DISK_FULL:
            return Reason.DISK_FULL
        case Reason.POLICY:
            return report.message
        case Reason.STATE_LOST:
            return f"{Reason.STATE_LOST}: the site's state is missing or damaged; {STATE_LOST_ADVICE}"
    if not report.outcome.failed:
        return ""
    return f"{report.exception_type or 'an error'} (the details stay on the site)"
