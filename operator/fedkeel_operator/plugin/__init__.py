"""`kubectl fedkeel`: one module per verb. It calls kubectl, so it has exactly the user's access."""

import click

from fedkeel_operator.plugin.fetch import fetch
from fedkeel_operator.plugin.invitations import invite, revoke
from fedkeel_operator.plugin.logs import logs
from fedkeel_operator.plugin.status import status
from fedkeel_operator.plugin.suspension import resume, suspend


@click.group(
    commands=[status, logs, suspend, resume, fetch, invite, revoke],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="fedkeel")
def _commands() -> None:
    """Work with Federations on a cluster."""


def main() -> None:
    _commands(prog_name="kubectl fedkeel")
