"""The commands `invite` and `revoke`, which give and withdraw an external site's access."""

import json
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import click

from fedkeel.pki.invites import DEFAULT_LIFETIME, Invite
from fedkeel.spec.consortium import MAX_INVITE_LIFETIME
from fedkeel.spec.loader import ManifestError, parse_federation
from fedkeel.spec.parties import Collaborator
from fedkeel.spec.schema import Federation
from fedkeel_operator.manifests import names, network, secrets
from fedkeel_operator.manifests.jobs import GENERATION_ANNOTATION
from fedkeel_operator.plugin.kubectl import FEDERATIONS, Kubectl, federation_names, with_kubectl
from fedkeel_operator.plugin.members import invite_member, revoke_member

_HOUR = timedelta(hours=1)
_POLL_SECONDS = 1


def _site_arguments(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the two ways to name a site: FEDERATION SITE, and --consortium NAME SITE."""
    decorators = (
        click.argument("first", metavar="[FEDERATION]", required=False, shell_complete=federation_names),
        click.argument("second", metavar="SITE", required=False),
        click.option("--consortium", metavar="NAME", help="Instead of FEDERATION: the site's Consortium."),
    )
    for decorate in reversed(decorators):
        command = decorate(command)
    return command


def _owner_and_site(first: str | None, second: str | None, consortium: str | None) -> tuple[str, str]:
    """Return the name of the Federation or the Consortium, and that of the site."""
    words = [word for word in (consortium, first, second) if word is not None]
    if len(words) != 2:
        raise click.UsageError("give either FEDERATION SITE, or --consortium NAME SITE")
    return words[0], words[1]


@click.command()
@_site_arguments
@click.option(
    "--hours",
    type=click.FloatRange(0, MAX_INVITE_LIFETIME // _HOUR, min_open=True),
    default=DEFAULT_LIFETIME / _HOUR,
    show_default=True,
    help="How long the invite can be used.",
)
@click.option(
    "--timeout-seconds",
    "timeout",
    default=120,
    show_default=True,
    help="With --consortium: how long to wait for the operator and the gateway.",
)
@with_kubectl
def invite(
    kubectl: Kubectl,
    first: str | None,
    second: str | None,
    consortium: str | None,
    hours: float,
    timeout: int,
) -> None:
    """Print an invite for an external site. It works once, for whoever has it.

    \b
    Examples:
      kubectl fedkeel invite digits zurich > zurich.invite
      kubectl fedkeel invite --consortium hospitals zurich > zurich.invite
    """
    name, site = _owner_and_site(first, second, consortium)
    if consortium is None:
        made = _invite_to_federation(kubectl, name, site, hours * _HOUR)
    else:
        made = invite_member(kubectl, name, site, hours * _HOUR, timeout)
    click.echo(made.to_text())
    click.echo(
        f"Send this to {site}, and to nobody else. It expires at {made.identity.expires_at:%F %T} UTC.",
        err=True,
    )


@click.command()
@_site_arguments
@click.option(
    "--timeout-seconds", "timeout", default=300, show_default=True, help="How long to wait for the effect."
)
@with_kubectl
def revoke(
    kubectl: Kubectl, first: str | None, second: str | None, consortium: str | None, timeout: int
) -> None:
    """Make an external site's invite and certificates worthless, by raising its credentialGeneration.

    \b
    Examples:
      kubectl fedkeel revoke digits zurich
      kubectl fedkeel revoke --consortium hospitals zurich
    """
    name, site = _owner_and_site(first, second, consortium)
    if consortium is None:
        generation = _revoke_in_federation(kubectl, name, site, timeout)
    else:
        generation = revoke_member(kubectl, name, site, timeout)
    click.echo(
        f"Revoked {site}. Rounds still wait for it, so invite it again or remove it from the spec. "
        f"If the manifest is kept in git, put credentialGeneration: {generation} there too."
    )


def _invite_to_federation(kubectl: Kubectl, federation: str, site: str, lifetime: timedelta) -> Invite:
    found, _, entry = _external_site(kubectl, federation, site, "invite")
    if site not in entry.site_names():
        raise click.ClickException(f"{site} has replicas; invite each of them, from {site}-0 on")
    address = found.spec.aggregator.external_address
    if not address:
        raise click.ClickException(
            "set spec.aggregator.externalAddress first, to the HOST:PORT that the site will dial; "
            f"with spec.aggregator.service, see kubectl get service {network.external_service_name(found)}"
        )
    secret = kubectl.get("secret", secrets.authority_secret_name(found))
    if not secret:
        raise click.ClickException(
            f"Federation {federation} has no CA yet; see kubectl fedkeel status {federation}"
        )
    authority = secrets.read_authority(secret)
    return Invite.issue(authority, address, site, entry.generation, datetime.now(UTC), lifetime)


def _revoke_in_federation(kubectl: Kubectl, federation: str, site: str, timeout: int) -> int:
    """Raise the site's credentialGeneration, and return it once the old aggregator has gone."""
    found, place, entry = _external_site(kubectl, federation, site, "revoke")
    if (entry.replicas or 1) > 1 and site != entry.name:
        raise click.ClickException(
            f"{site} shares its entry with other sites; to revoke them all, name {entry.name}"
        )
    path = f"/spec/collaborators/{place}"
    patch = [
        {"op": "test", "path": "/metadata/generation", "value": found.metadata.generation},
        {"op": "add", "path": f"{path}/credentialGeneration", "value": entry.generation + 1},
    ]
    kubectl.run("patch", f"{FEDERATIONS}/{federation}", "--type=json", f"--patch={json.dumps(patch)}")
    labels = names.labels(federation, names.AGGREGATOR)
    give_up_at = time.monotonic() + timeout
    while any(_is_older(job, found.metadata.generation + 1) for job in kubectl.find("jobs", labels)):
        if time.monotonic() > give_up_at:
            raise click.ClickException(
                "the old aggregator is still there, so the site can still take part; is the operator running?"
            )
        time.sleep(_POLL_SECONDS)
    return entry.generation + 1


def _is_older(job: names.Object, generation: int) -> bool:
    """Say whether an aggregator's Job was made for an earlier spec, and so still accepts the site.

    A Job is deleted only after its pods, so once it has gone, that aggregator has too.
    """
    return int(job["metadata"]["annotations"][GENERATION_ANNOTATION]) < generation


def _external_site(kubectl: Kubectl, name: str, site: str, verb: str) -> tuple[Federation, int, Collaborator]:
    """Return the Federation, the index of the site's entry in `spec.collaborators`, and that entry."""
    try:
        federation = parse_federation(kubectl.federation(name))
    except ManifestError as error:
        raise click.ClickException(str(error)) from None
    if consortium := federation.spec.consortium:
        raise click.ClickException(
            f"Federation {name} takes its external sites from Consortium {consortium}; "
            f"run kubectl fedkeel {verb} --consortium {consortium} {site}"
        )
    for place, entry in enumerate(federation.spec.collaborators):
        if entry.external and site in (*entry.site_names(), entry.name):
            return federation, place, entry
    raise click.ClickException(
        f"Federation {name} has no external site {site}; "
        f"add {{name: {site}, external: true}} to spec.collaborators"
    )
