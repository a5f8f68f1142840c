"""Stores what a person at the site has decided. There is one file for each Federation's name."""

import getpass
import os
from datetime import UTC, datetime
from pathlib import Path

from pydantic import AwareDatetime

from fedkeel.consortium.messages import Verdict
from fedkeel.consortium.offers import Offer
from fedkeel.pki.credentials import write_private
from fedkeel.standing.proposals import Subject
from fedkeel.standing.site import Site
from fedkeel.status.history import Record


class Choice(Record):
    """A person's approval or refusal of one proposal."""

    verdict: Verdict
    by: str
    time: AwareDatetime
    reason: str = ""
    subject: Subject | None = None
    """Only a refusal may lack it, as when site.yaml has no learner for the run."""


def read_choice(site: Site, federation: str) -> Choice | None:
    """Return the choice for a Federation. A damaged file counts as a refusal, as it may have been one."""
    try:
        return Choice.model_validate_json(_path(site, federation).read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError):
        reason = "the file of this decision cannot be read, so someone at the site has to decide again"
        return Choice(verdict=Verdict.DECLINED, by="nobody", time=datetime.now(UTC), reason=reason)


def choose(
    site: Site,
    federation: str,
    offer: Offer | None,
    subject: Subject | None,
    verdict: Verdict,
    reason: str = "",
) -> None:
    """Log a person's decision, and then store it. A run that has ended can be declined, and has no offer."""
    choice = Choice(verdict=verdict, by=_user(), time=datetime.now(UTC), reason=reason, subject=subject)
    details = choice.model_dump(
        mode="json", by_alias=True, exclude={"time", "verdict"}, exclude_defaults=True
    )
    site.audit_log.write("decided", offer, {"federation": federation, "decision": verdict, **details})
    write_private(_path(site, federation), choice.to_json().encode())


def earlier_runs(site: Site) -> list[str]:
    """Return the names of the Federations that a person has decided on, or that have a state folder."""
    decided = {path.stem for path in site.state_dir.glob("decisions/[!.]*.json")}
    begun = {path.name.rpartition("-")[0] for path in site.state_dir.glob("runs/*-*")}
    return sorted(decided | begun)


def _path(site: Site, federation: str) -> Path:
    return site.state_dir / "decisions" / f"{federation}.json"


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"user {os.getuid()}"
