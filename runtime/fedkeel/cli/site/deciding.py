"""`fedkeel site list`, `approve` and `decline`. They work on the state folder, which `serve` watches."""

import sys
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

import click

from fedkeel import limits
from fedkeel.cli.inputs import refuse, warn
from fedkeel.cli.site.options import refusing_bad_input, with_paths

if TYPE_CHECKING:
    from fedkeel.standing.judging import Case
    from fedkeel.standing.site import Paths, Site

_STALE_AFTER = timedelta(seconds=90)


@click.command("list")
@click.argument("federation", required=False)
@click.option("--all", "with_earlier", is_flag=True, help="Also show the runs that are no longer offered.")
@with_paths
def list_runs(paths: "Paths", federation: str | None, with_earlier: bool) -> None:
    """Show each run that is offered, or only that of FEDERATION.

    \b
    Example:
      fedkeel site list
    """
    from fedkeel.standing.checking import privacy_lines
    from fedkeel.standing.describing import describe_earlier

    with refusing_bad_input():
        site, cases = _cases(paths)
        earlier = _no_longer_offered(site, cases)
        if federation and federation in earlier:
            blocks = [describe_earlier(site, federation)]
        elif federation:
            blocks = [_with_commands(_case_of(federation, cases))]
        else:
            blocks = [_with_commands(case) for case in cases] or ["No run is offered."]
            if with_earlier:
                blocks += [describe_earlier(site, name) for name in earlier]
            elif earlier:
                blocks.append(f"Earlier runs: {len(earlier)}. `fedkeel site list --all` shows them.")
            blocks += privacy_lines(site)
    click.echo("\n\n".join(blocks))


@click.command()
@click.argument("federation")
@click.argument("shown", metavar="[CODE]", required=False)
@with_paths
def approve(paths: "Paths", federation: str, shown: str | None) -> None:
    """Let the site take part in the run of FEDERATION.

    CODE is from `fedkeel site list`, and makes sure that you approve exactly what you have read. Without it,
    this shows the run and asks.

    \b
    Example:
      fedkeel site approve heart
    """
    from fedkeel.consortium.messages import Verdict
    from fedkeel.standing.choices import choose
    from fedkeel.standing.describing import describe

    with refusing_bad_input():
        site, cases = _cases(paths, afresh=federation)
        case = _case_of(federation, cases)
        if case.verdict is Verdict.REFUSED or not case.proposal:
            refuse(f"site.yaml does not allow {federation}: {case.reason}")
        subject = case.proposal.subject
        if shown is None and not sys.stdin.isatty():
            refuse(f"give the CODE that `fedkeel site list {federation}` prints, or use a terminal")
        if shown is None:
            click.echo(describe(case))
            click.confirm(f"\nApprove {federation}?", abort=True)
        elif shown != subject.code:
            refuse(f"{federation} is not the run that this CODE was shown for; read it again with `list`")
        choose(site, federation, case.offer, subject, Verdict.APPROVED)
    click.echo(f"Approved {federation}.")


@click.command()
@click.argument("federation")
@click.option("--reason", default="", help="The coordinator is shown this.")
@with_paths
def decline(paths: "Paths", federation: str, reason: str) -> None:
    """Keep the site out of the run of FEDERATION, or stop its part in it.

    Declining a run that has ended keeps it from being extended or started again.

    \b
    Example:
      fedkeel site decline heart --reason "Our ethics board has not met yet"
    """
    from fedkeel.consortium.messages import Verdict
    from fedkeel.standing.choices import choose
    from fedkeel.standing.judging import approving_rule
    from fedkeel.text import printable

    if len(reason) > limits.MAX_MESSAGE_CHARS:
        refuse(f"--reason has {len(reason)} characters; shorten it to {limits.MAX_MESSAGE_CHARS}")
    with refusing_bad_input():
        site, cases = _cases(paths)
        offer = None
        proposal = None
        if federation not in _no_longer_offered(site, cases):
            case = _case_of(federation, cases)
            offer = case.offer
            proposal = case.proposal
        subject = proposal.subject if proposal else None
        choose(site, federation, offer, subject, Verdict.DECLINED, printable(reason))
    click.echo(f"Declined {federation}.")
    if proposal and (rule := approving_rule(proposal)):
        warn(f"{rule} would approve the same run under another name")


def _cases(paths: "Paths", afresh: str | None = None) -> "tuple[Site, list[Case]]":
    """Judge the stored offers, and warn if they may be out of date."""
    from fedkeel.standing.judging import judge
    from fedkeel.standing.keys import Keys
    from fedkeel.standing.site import Site

    site = Site.load(paths, warn)
    keys = Keys(site.state_dir)
    offers = keys.enrolled(site.file.name).offers
    contact = keys.last_contact()
    if contact is None or datetime.now(UTC) - contact.time > _STALE_AFTER:
        warn("`fedkeel site serve` is not running, so no offer arrives and no decision is sent; start it")
    elif contact.problem:
        warn(f"the site is out of touch with the consortium, so the offers may be old. {contact.problem}")
    return site, judge(site, offers, afresh)


def _with_commands(case: "Case") -> str:
    from fedkeel.consortium.messages import Verdict
    from fedkeel.standing.describing import describe

    name = case.offer.federation
    lines = [describe(case)]
    if case.proposal and case.verdict in (Verdict.PENDING, Verdict.DECLINED):
        lines.append(f"  To approve: fedkeel site approve {name} {case.proposal.subject.code}")
    if case.verdict in (Verdict.PENDING, Verdict.APPROVED):
        lines.append(f"  To decline: fedkeel site decline {name} --reason TEXT")
    return "\n".join(lines)


def _no_longer_offered(site: "Site", cases: "list[Case]") -> list[str]:
    from fedkeel.standing.choices import earlier_runs

    offered = {case.offer.federation for case in cases}
    return [name for name in earlier_runs(site) if name not in offered]


def _case_of(federation: str, cases: "list[Case]") -> "Case":
    names = [case.offer.federation for case in cases]
    if federation not in names:
        refuse(f"no run named {federation!r} is offered; the offers are: {', '.join(names) or 'none'}")
    return cases[names.index(federation)]
