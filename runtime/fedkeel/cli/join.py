"""`fedkeel join`: takes part in a federation as an external site."""

from pathlib import Path

import click

from fedkeel.cli.inputs import ABSOLUTE_PATH, refuse, warn


@click.command()
@click.argument("invite", required=False)
@click.option(
    "--site",
    "site_file",
    type=ABSOLUTE_PATH,
    default="site.yaml",
    show_default=True,
    help="The site's own settings.",
)
@click.option(
    "--check", is_flag=True, help="Try each step of the way in, and show the federation's settings."
)
@click.option("--print-manifest", is_flag=True, help="Print Kubernetes objects that run this site.")
@click.option("--image", help="For --print-manifest: an image with fedkeel and the learner.")
@click.option("--name", help="For --print-manifest: the objects' name.  [default: fedkeel-SITE]")
@click.option("--openshift", is_flag=True, help="For --print-manifest: let the cluster assign the user's ID.")
@click.option("--state-dir", type=ABSOLUTE_PATH, help="In place of stateDir in site.yaml.")
@click.option(
    "--code",
    type=ABSOLUTE_PATH,
    help="The folder to import from and to work in.  [default: that of site.yaml]",
)
def join(
    invite: str | None,
    site_file: Path,
    check: bool,
    print_manifest: bool,
    image: str | None,
    name: str | None,
    openshift: bool,
    state_dir: Path | None,
    code: Path | None,
) -> None:
    """Take part in someone else's federation, until it ends.

    INVITE is a file that holds the invite, or - for standard input. It is needed only the first time. Exits 0
    if the run succeeded, 1 if it failed or the site was refused, 2 for bad input, and 75 on giving up.

    \b
    Example:
      fedkeel join zurich.invite --site site.yaml
    """
    if print_manifest != bool(image) or (print_manifest and (check or not invite)):
        raise click.UsageError("--print-manifest goes with --image and an INVITE, and not with --check")
    if (name or openshift) and not print_manifest:
        raise click.UsageError("--name and --openshift go with --print-manifest")

    from fedkeel.process import exit_when_terminated, importing_for_good

    exit_when_terminated()
    with importing_for_good():
        from fedkeel.cli.serving import serve_and_exit
        from fedkeel.external.manifest import manifest
        from fedkeel.external.membership import Keyring, read_invite
        from fedkeel.external.signing_key import SigningKey
        from fedkeel.external.site import ExternalSite
        from fedkeel.spec.loader import ManifestError
        from fedkeel.spec.site_file import load_site_file
        from fedkeel.transport.proxies import Proxy

    try:
        file = load_site_file(site_file, warn)
        if not check and (reason := file.missing_digest()):
            refuse(reason)
        parsed_invite = read_invite(invite) if invite else None
        if parsed_invite and parsed_invite.consortium_key:
            refuse("this invite is to a consortium, and not to one run; use `fedkeel site enrol` with it")
        signing_key = SigningKey(file, site_file.parent)
        key_pem = None if check else signing_key.pem_if_needed()
        if parsed_invite and image:
            objects = manifest(
                file, parsed_invite, image, name, is_for_openshift=openshift, signing_key=key_pem
            )
            click.echo(objects, nl=False)
            return
        state_dir = state_dir or site_file.parent / Path(file.state_dir).expanduser()
        membership = Keyring(state_dir).membership(parsed_invite)
        proxy = Proxy.for_reaching(membership.address, file.proxy)
    except (ManifestError, ValueError, OSError) as error:
        refuse(error)
    site = ExternalSite(file, code or site_file.parent, state_dir, membership, proxy, signing_key)
    activity = site.check if check else site.work
    serve_and_exit(lambda _: activity(), [], exit_with_stdin=False)
