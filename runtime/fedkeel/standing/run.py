"""The process that does one approved run. `fedkeel site serve` writes its Job as one line to its input."""

import contextlib
import logging
import sys
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fedkeel import logs
from fedkeel.collaborator.policy import ExternalSitePolicy
from fedkeel.collaborator.process.host import LearnerHost
from fedkeel.collaborator.process.ipc import AnyPath, LearnerSource
from fedkeel.collaborator.session import run_session
from fedkeel.consortium import names
from fedkeel.consortium.offers import Offer
from fedkeel.pki.credentials import Credentials
from fedkeel.process import Exit
from fedkeel.protocol.tasks import Kind, Order
from fedkeel.spec.site_file import SiteFile
from fedkeel.standing.audit import AuditLog
from fedkeel.standing.budgets import account_for
from fedkeel.standing.file import AuditLogLimits
from fedkeel.standing.keys import Membership
from fedkeel.standing.proposals import Proposal
from fedkeel.status.history import Record
from fedkeel.storage.folder import Folder
from fedkeel.transport.channels import Incompatible, Rejected
from fedkeel.transport.proxies import Proxy
from fedkeel.transport.renewal import Renewer

log = logging.getLogger(__name__)

_TALLY = "tally.json"
_GIVEN_UP = "given-up"


class Job(Record):
    """Everything that a run's process needs. It reads no site.yaml, so it does just what was approved."""

    offer: Offer
    file: SiteFile
    source: LearnerSource
    kinds: list[Kind]
    scores_trained_models: bool
    address: str
    key: str = Field(repr=False)
    proxy: str | None = Field(repr=False)
    signing_key: AnyPath
    log_folder: AnyPath
    log_limits: AuditLogLimits

    @classmethod
    def of(cls, proposal: Proposal, membership: Membership) -> "Job":
        site = proposal.site
        learner = proposal.learner
        account = account_for(proposal)
        source = LearnerSource(
            site=site.file.name,
            entrypoint=learner.entrypoint or "",
            command=tuple(learner.command or ()),
            code=site.code,
            state_dir=proposal.folder,
            cache_dir=proposal.folder / "cache",
            code_hash=learner.code_hash,
            data_budget=account.budget if account else None,
        )
        return cls.model_construct(
            offer=proposal.offer,
            file=proposal.site_file,
            source=source,
            kinds=sorted(proposal.kinds),
            scores_trained_models=proposal.settings.locally_tuned and Kind.EVALUATE in proposal.kinds,
            address=membership.address,
            key=membership.key,
            proxy=site.file.proxy,
            signing_key=site.signing_key().path,
            log_folder=site.state_dir,
            log_limits=site.file.audit_log,
        )

    def to_json(self) -> str:
        # A missing field must not take a default here, so None is written too.
        return self.model_dump_json(by_alias=True)

    @property
    def essence(self) -> str:
        """All that a running process has to be started again for. It renews its certificate by itself."""
        lasting = {name: True for name in type(self).model_fields if name != "offer"}
        return self.model_dump_json(include={**lasting, "offer": {"federation", "run", "authority"}})


class Tally(Record):
    """How much a run has sent, for `list` and the metrics. The audit log is the record that counts."""

    reports: int = 0
    bytes: int = 0
    round: int = 0
    ending: Literal["succeeded", "failed"] | None = None
    """How the run has ended, as the aggregator has said."""

    @classmethod
    def read(cls, run_folder: Path) -> "Tally":
        try:
            return cls.model_validate_json((run_folder / _TALLY).read_bytes())
        except (OSError, ValueError):
            return cls()

    def write(self, run_folder: Path) -> None:
        draft = run_folder / f".{_TALLY}"
        draft.write_text(self.to_json())
        draft.replace(run_folder / _TALLY)


class ApprovedRunPolicy(ExternalSitePolicy):
    """Holds the aggregator to what the site has approved, and writes what is sent into the audit log."""

    def __init__(self, job: Job) -> None:
        super().__init__(_with_every_round_given_up(job), job.source.state_dir, job.signing_key)
        self._job = job
        self._audit_log = AuditLog(job.log_folder, job.log_limits)
        self._tally = Tally.read(job.source.state_dir)
        self.log_file = self._audit_log.path
        # `fedkeel site serve` ends this process once the run is no longer offered.
        self.give_up_after_seconds = None

    def objection_to(self, order: Order) -> str | None:
        if order.kind.is_known and order.kind not in self._job.kinds:
            return f"{order} is no part of the run that this site has approved"
        if order.score_tuned and not self._job.scores_trained_models:
            return "scoring its own trained model is no part of the run that this site has approved"
        return None

    def record(self, entry: dict[str, Any]) -> None:
        self._audit_log.write("sent", self._job.offer, entry)
        before = self._tally
        self._tally = Tally(
            reports=before.reports + 1,
            bytes=before.bytes + entry.get("bytes", 0),
            round=max(before.round, entry["round"]),
        )
        with contextlib.suppress(OSError):
            self._tally.write(self._job.source.state_dir)


def _with_every_round_given_up(job: Job) -> SiteFile:
    """Store the round that the site has agreed to give up, so that no later offer can take that back."""
    masking = job.file.secure_aggregation
    if masking is None:
        return job.file
    folder = Folder(job.source.state_dir)
    for round in masking.abandon_round:
        folder.put(f"{_GIVEN_UP}/{round}", Path.touch)
    stored = [name.removeprefix(f"{_GIVEN_UP}/") for name in folder.names(_GIVEN_UP)]
    rounds = sorted(int(name) for name in stored if name.isdigit())
    return job.file.model_copy(
        update={"secure_aggregation": masking.model_copy(update={"abandon_round": rounds})}
    )


def read_job() -> Job:
    """Read the job from standard input, and have every line of this process's log name the run."""
    job = Job.model_validate_json(sys.stdin.buffer.readline())
    logs.context["federation"] = job.offer.federation
    logs.configure(f"%(asctime)s %(levelname)s [{job.offer.federation}] %(message)s")
    return job


async def work(job: Job) -> int:
    """Take part in the run until it ends."""
    offer = job.offer
    renewer = Renewer(
        job.address,
        job.source.site,
        Credentials(offer.authority.encode(), offer.certificate.encode(), job.key.encode()),
        Proxy.for_reaching(job.address, job.proxy),
        # No renewal certificate is kept, because the offer always has a recent one.
        save_certificate=lambda _: None,
        server_name=names.server_name(names.run_label(offer.run), job.address),
    )
    job.source.state_dir.mkdir(parents=True, exist_ok=True)
    host = LearnerHost([job.source.site], ends_orphans=True)
    policy = ApprovedRunPolicy(job)
    try:
        stop = await run_session(renewer, host, job.source, policy)
    except (Rejected, Incompatible) as error:
        log.error("The run's aggregator turned this site away: %s", error)
        return Exit.RETRY
    finally:
        await host.close()
    folder = job.source.state_dir
    ending = "failed" if stop.failed else "succeeded"
    Tally.read(folder).model_copy(update={"ending": ending}).write(folder)
    if policy.saved_models:
        log.info("The run's models are in %s", folder)
    return Exit.DONE
