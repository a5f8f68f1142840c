"""The `fedkeel` command: one module per verb. Verbs import what they need when they run, so help is quick."""

import click

from fedkeel.cli.aggregator import aggregator
from fedkeel.cli.collaborator import collaborator
from fedkeel.cli.export import export
from fedkeel.cli.join import join
from fedkeel.cli.run import run
from fedkeel.cli.validate import validate


@click.group(
    commands=[run, validate, join, aggregator, collaborator, export],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="fedkeel")
def main() -> None:
    """Federated learning from one manifest."""
