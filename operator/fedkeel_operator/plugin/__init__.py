"""The plugin `kubectl fedkeel`. It works by calling kubectl, so it has exactly the user's access."""

import sys

import click
from click.shell_completion import ShellComplete

from fedkeel_operator.plugin.fetch import fetch
from fedkeel_operator.plugin.invitations import invite, revoke
from fedkeel_operator.plugin.logs import logs
from fedkeel_operator.plugin.runs import delete_run, runs
from fedkeel_operator.plugin.status import status
from fedkeel_operator.plugin.suspension import resume, suspend


@click.group(
    commands=[status, logs, suspend, resume, fetch, runs, delete_run, invite, revoke],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="fedkeel")
def commands() -> None:
    """Work with Federations on a cluster.

    \b
    Example:
      kubectl fedkeel status digits
    """


def main() -> None:
    commands(prog_name="kubectl fedkeel")


def complete() -> None:
    """Print the completions that kubectl asks for. A last line of `:4` tells it to offer no file names."""
    *words, partial = sys.argv[1:] or [""]
    offers = ShellComplete(commands, {}, "kubectl fedkeel", "").get_completions(words, partial)
    for offer in offers:
        if offer.type == "plain":
            click.echo(f"{offer.value}\t{offer.help or ''}")
    click.echo(":0" if any(offer.type != "plain" for offer in offers) else ":4")
