"""The `fedkeel` command: one module per verb. Verbs import what they need when they run, so help is quick."""

import click

from fedkeel.cli.aggregator import aggregator
from fedkeel.cli.collaborator import collaborator
from fedkeel.cli.completion import completion
from fedkeel.cli.erase import erase
from fedkeel.cli.export import export
from fedkeel.cli.gateway import gateway
from fedkeel.cli.init import init
from fedkeel.cli.join import join
from fedkeel.cli.pod import pod
from fedkeel.cli.report import report
from fedkeel.cli.run import run
from fedkeel.cli.schema import schema
from fedkeel.cli.site import site
from fedkeel.cli.validate import validate


@click.group(
    commands=[
        *(init, run, report, validate, join, site, schema, completion),
        *(aggregator, collaborator, pod, gateway, export, erase),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="fedkeel")
def main() -> None:
    """Federated learning from one manifest.

    \b
    Example:
      fedkeel init mine
      fedkeel run mine/federation.yaml
      fedkeel report runs
    """
