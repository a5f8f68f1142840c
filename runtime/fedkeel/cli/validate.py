"""`fedkeel validate`: checks a manifest without running it."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedkeel.cli.inputs import load_or_exit, refuse, set_option, warn

if TYPE_CHECKING:
    from fedkeel.spec.overrides import Override
    from fedkeel.spec.schema import FederationSpec
    from fedkeel.spec.secure_aggregation import SecureAggregation


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@set_option
def validate(file: Path, overrides: "list[Override]") -> None:
    """Check a manifest without running it. Exits 0 if it is valid, else 2.

    It does not import the learner, and leaves pod templates and a consortium's members to the cluster.

    \b
    Example:
      fedkeel validate federation.yaml
    """
    from fedkeel.spec.goals import assumed_goal
    from fedkeel.spec.membership import field_of_the_operator
    from fedkeel.spec.privacy import SHOWS_BATCHES

    federation = load_or_exit(file, overrides)
    name = federation.metadata.name
    spec = federation.spec
    if problem := field_of_the_operator(spec):
        refuse(f"{click.format_filename(file)}: spec: {problem}")
    if assumption := assumed_goal(spec.evaluation.best):
        warn(assumption)
    if unused := spec.unused_settings_warning():
        warn(unused)
    click.echo(f"{click.format_filename(file)}: Federation {name} is valid ({spec.describe_size()})")
    if masking := spec.secure_aggregation:
        _describe_masking(spec, masking)
    if privacy := spec.record_privacy:
        limit = f"stops before {privacy.max_epsilon:g}" if privacy.max_epsilon else "has no limit"
        click.echo(
            f"Each site counts its own epsilon at delta {privacy.delta:g}, and {limit} unless its site.yaml "
            "sets another. What a round costs depends on the learner's steps"
        )
        if privacy.sample_rate is None:
            warn(SHOWS_BATCHES)
    elif spec.privacy:
        from fedkeel.workflows.train.budget import forecast

        rounds, epsilon = forecast(spec)
        click.echo(
            f"It will run {rounds} of them, and spend epsilon {epsilon:.4g} at delta {spec.privacy.delta:g}"
        )


def _describe_masking(spec: "FederationSpec", masking: "SecureAggregation") -> None:
    from fedkeel.workflows.secure import warnings

    if not warnings.masks_nothing(spec):
        needed = "every site that has the task Train"
        if masking.min_sites:
            needed = f"at least {masking.min_sites} sites"
        click.echo(f"Updates and sums are masked, and each total needs {needed}. Metrics are not masked")
    for warning in warnings.about_the_spec(spec):
        warn(warning)
