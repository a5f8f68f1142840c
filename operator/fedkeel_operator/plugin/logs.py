"""The command `logs`, which prints the logs of a run's pods."""

import click

from fedkeel_operator.manifests import names
from fedkeel_operator.plugin.kubectl import Kubectl, federation_argument, selector, with_kubectl


@click.command()
@federation_argument
@click.argument("site", required=False)
@click.option("--aggregator", is_flag=True, help="Only the aggregator's.")
@click.option("--follow", "-f", is_flag=True, help="Stream the logs of the pods that run now.")
@click.option(
    "--tail", type=int, default=-1, metavar="N", help="The last N lines of each pod.  [default: all]"
)
@with_kubectl
def logs(
    kubectl: Kubectl, federation: str, site: str | None, aggregator: bool, follow: bool, tail: int
) -> None:
    """Print the logs of a run's pods, or of one site's. Sidecars and pods that crashed are included.

    \b
    Example:
      kubectl fedkeel logs digits shard-0 --follow
    """
    if site and aggregator:
        raise click.UsageError("give a site or --aggregator, not both")
    labels = {names.FEDERATION_LABEL: federation}
    if site or aggregator:
        component = names.COLLABORATOR if site else names.AGGREGATOR
        labels = names.labels(federation, component, site)
    # Count only the pods that have started. A pending pod has no log, and would make kubectl stop at it.
    started = [pod for pod in kubectl.find("pods", labels) if pod["status"]["phase"] != "Pending"]
    if not started:
        # This raises a better error if the Federation does not exist.
        kubectl.federation(federation)
        whose = f"site {site!r} of " if site else ""
        raise click.ClickException(
            f"{whose}{federation} has no started pod; see kubectl fedkeel status {federation}"
        )
    streams = sum(
        len(pod["spec"].get(kind, ())) for pod in started for kind in ("initContainers", "containers")
    )
    flags = [
        f"--tail={tail}",
        f"--follow={follow}",
        f"--max-log-requests={streams + 5}",
        "--all-containers",
        "--ignore-errors",
    ]
    has_several_pods = any(names.POD_LABEL in pod["metadata"]["labels"] for pod in started)
    is_mixed = has_several_pods or not (site or aggregator)
    kubectl.become("logs", selector(labels), f"--prefix={is_mixed}", *flags)
