"""`fedkeel site enrol` and `fedkeel site check`."""

import sys
from typing import TYPE_CHECKING

import click

from fedkeel.cli.inputs import warn
from fedkeel.cli.site.options import refusing_bad_input, with_paths

if TYPE_CHECKING:
    from fedkeel.pki.invites import Invite
    from fedkeel.standing.site import Paths, Site

_FAILED = 1


@click.command()
@click.argument("invite")
@click.option(
    "--print-manifest", is_flag=True, help="Print Kubernetes objects that enrol and serve the site."
)
@click.option("--image", help="For --print-manifest: an image with fedkeel and the learners.")
@click.option("--name", help="For --print-manifest: the objects' name.  [default: fedkeel-SITE]")
@click.option("--openshift", is_flag=True, help="For --print-manifest: let the cluster assign the user's ID.")
@with_paths
def enrol(
    paths: "Paths", invite: str, print_manifest: bool, image: str | None, name: str | None, openshift: bool
) -> None:
    """Become a member of a consortium. This is done once.

    INVITE is a file that holds the invite, or - for standard input. Exits 1 if the site is refused, 2 for bad
    input, and 75 if the consortium stays out of reach for a minute.

    \b
    Example:
      fedkeel site enrol zurich.invite
    """
    if print_manifest != bool(image):
        raise click.UsageError("--print-manifest and --image go together")
    if (name or openshift) and not print_manifest:
        raise click.UsageError("--name and --openshift go with --print-manifest")

    from fedkeel.external.membership import read_invite
    from fedkeel.standing.enrolling import require_fit
    from fedkeel.standing.keys import Keys
    from fedkeel.standing.manifest import manifest
    from fedkeel.standing.site import Site

    with refusing_bad_input():
        site = Site.load(paths, warn)
        parsed = read_invite(invite)
        require_fit(site, parsed)
        if not image:
            sys.exit(_enrol(site, parsed))
        if Keys(site.state_dir).membership():
            warn(
                f"the site has enrolled from {site.state_dir} already. Copy that folder into the claim, "
                "or the pod will be refused, and its counts of privacy will start from 0"
            )
        click.echo(manifest(site, parsed, image, name, is_for_openshift=openshift), nl=False)


def _enrol(site: "Site", invite: "Invite") -> int:
    import asyncio

    from fedkeel import logs
    from fedkeel.external.preflight import Blocked
    from fedkeel.process import Exit
    from fedkeel.standing.enrolling import enrol
    from fedkeel.text import printable
    from fedkeel.transport.channels import CallFailed, Incompatible, Rejected

    logs.configure("%(message)s")
    try:
        card = asyncio.run(enrol(site, invite)).card
    except Blocked as error:
        click.echo(f"Error: cannot reach the consortium. {error.step}: {error}", err=True)
        return _FAILED
    except (Rejected, Incompatible) as error:
        click.echo(f"Error: the consortium turned this site away: {printable(str(error))}", err=True)
        return _FAILED
    except CallFailed as error:
        click.echo(f"Error: the consortium is out of reach; the invite is still good. {error}", err=True)
        return Exit.RETRY
    click.echo(f"{card.member} is a member of the consortium {printable(card.consortium)}.")
    click.echo(f"Its key is in {site.state_dir}. Keep `fedkeel site serve` running from now on.")
    return Exit.DONE


@click.command()
@with_paths
def check(paths: "Paths") -> None:
    """Check site.yaml and the connection, build each learner, and read its table.

    It also prints each learner's codeHash, and the fingerprint by which other sites can pin this one.

    \b
    Example:
      fedkeel site check
    """
    from fedkeel.standing import checking
    from fedkeel.standing.site import Site

    with refusing_bad_input():
        if not checking.check(Site.load(paths, warn)):
            sys.exit(_FAILED)
