"""`kubectl fedkeel`: one module per verb. It calls kubectl, so it has exactly the user's access."""

import click

from fedkeel_operator.plugin.fetch import fetch


@click.group(commands=[fetch], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fedkeel")
def _commands() -> None:
    """Work with Federations on a cluster."""


def main() -> None:
    _commands(prog_name="kubectl fedkeel")
