"""`fedkeel site check`: tries what `serve` will need, and prints the lines that go into site.yaml files."""

import click

from fedkeel.external.preflight import Blocked, walk
from fedkeel.external.signing_key import BadSigningKey
from fedkeel.standing.budgets import accounts_in_use, spent_epsilon
from fedkeel.standing.file import OfferedLearner
from fedkeel.standing.keys import Keys, route_to_desk
from fedkeel.standing.site import Site
from fedkeel.standing.trial import try_learner


def check(site: Site) -> bool:
    """Print a line for each step, and return whether all have passed. It may make the site's signing key."""
    click.echo("ok      site.yaml: it is valid")
    results = [_check_learner(site, learner) for learner in site.file.learners]
    results += [_check_connection(site), _check_signing_key(site)]
    return all(results)


def privacy_lines(site: Site) -> list[str]:
    lines = []
    for data, account in accounts_in_use(site):
        budget = account.budget
        limit = f" of {budget.max_epsilon:g}" if budget.max_epsilon else ", with no limit"
        lines.append(
            f"{data.name} has spent epsilon {spent_epsilon(account):.3g}{limit} under {budget.mode}."
        )
    return lines


def _check_learner(site: Site, learner: OfferedLearner) -> bool:
    step = f"learner {learner.name}"
    found = site.code_hash(learner)
    if learner.entrypoint and not found:
        click.echo(f"FAILED  {step}: {learner.entrypoint} is neither in {site.code} nor among the packages")
        return False
    if learner.code_hash and learner.code_hash != found:
        click.echo(f"FAILED  {step}: its files have the hash {found!r}; read the change, and update codeHash")
        return False
    works, finding = True, "it is a script, which only a run starts"
    if learner.entrypoint:
        works, finding = try_learner(site, learner)
    click.echo(f"{'ok' if works else 'FAILED':8}{step}: {finding}")
    if not works and learner.settable:
        click.echo(f"        No run has set {', '.join(learner.settable)} here, so that needs a default.")
    if found:
        click.echo(f"        codeHash: {found}")
    return works


def _check_connection(site: Site) -> bool:
    keys = Keys(site.state_dir)
    if keys.membership() is None:
        click.echo("skipped connection: the site has not enrolled yet")
        return True
    enrolled = keys.enrolled(site.file.name)
    route = route_to_desk(enrolled.membership.address, enrolled.credentials.authority, site.file.proxy)
    try:
        for step, finding in walk(route):
            click.echo(f"ok      {step}: {finding}")
    except Blocked as error:
        click.echo(f"FAILED  {error.step}: {error}")
        return False
    return True


def _check_signing_key(site: Site) -> bool:
    key = site.signing_key()
    try:
        site.make_folders_private()
        fingerprint = key.fingerprint()
        for data in site.file.data:
            site.signing_key(data).pem_if_needed()
    except BadSigningKey as error:
        click.echo(f"FAILED  signing key: {error}")
        return False
    click.echo(f"ok      signing key: {key.path}")
    click.echo(
        "\nOther sites can pin this one with the line below. Do not send it by way of the coordinator."
    )
    click.echo(f"{site.file.name}: {fingerprint}")
    return True
