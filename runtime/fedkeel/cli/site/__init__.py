"""`fedkeel site`: the commands of a consortium's member."""

import click

from fedkeel.cli.site.deciding import approve, decline, list_runs
from fedkeel.cli.site.enrolling import check, enrol
from fedkeel.cli.site.serving import serve, work


@click.group(commands=[enrol, check, serve, list_runs, approve, decline, work])
def site() -> None:
    """Be a member of a consortium: enrol once, and decide on each run.

    \b
    Example:
      fedkeel site enrol zurich.invite
      fedkeel site serve &
      fedkeel site list
    """
