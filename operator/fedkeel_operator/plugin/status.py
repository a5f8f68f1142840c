from datetime import timedelta

import click

from fedkeel.status.live import TRAINING
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import UNSEEN
from fedkeel_operator.plugin.kubectl import FEDERATIONS, Kubectl, federation_argument, with_kubectl
from fedkeel_operator.plugin.tables import table

_BAR_CHARS = 20


@click.command()
@federation_argument
@click.option(
    "--output", "-o", metavar="FORMAT", help="As for kubectl get: json, yaml, jsonpath=... and so on."
)
@with_kubectl
def status(kubectl: Kubectl, federation: str, output: str | None) -> None:
    """Show a run's progress, its sites, and whom it waits for.

    \b
    Example:
      kubectl fedkeel status digits
    """
    if output:
        click.echo(kubectl.run("get", FEDERATIONS, f"--output={output}", "--", federation), nl=False)
    else:
        click.echo(describe(kubectl.federation(federation)))


def describe(federation: Object) -> str:
    meta, rounds, found = (
        federation["metadata"],
        federation["spec"]["rounds"],
        federation.get("status", UNSEEN),
    )
    done, storage, best = found.get("round", 0), found.get("storage", {}), found.get("best")
    filled = min(_BAR_CHARS, _BAR_CHARS * done // rounds)
    facts = [
        ("Federation", f"{meta['namespace']}/{meta['name']}"),
        ("Run", found.get("runId")),
        ("Phase", found.get("phase", "Pending")),
        ("Progress", f"[{'#' * filled:.<{_BAR_CHARS}}] round {done} of {rounds}"),
        ("Time left", _time_left(found, rounds - done)),
        ("Now", found["message"]),
        *((task.capitalize(), _numbers(means)) for task, means in sorted(found.get("metrics", {}).items())),
        ("Best", best and f"{best['metric']} {best['value']:.4g}, in round {best['round']}"),
        ("Epsilon", f"{found['epsilon']:.4g}" if "epsilon" in found else ""),
        ("Results", storage.get("url") or (storage and f"claim {storage['claimName']}")),
        *(("Problem", line) for line in _problems(found) if line != found["message"]),
        *(("Warning", warning) for warning in found.get("warnings", ())),
    ]
    if found["observedGeneration"] not in (0, meta["generation"]):
        facts.append(("Warning", "The operator has not yet seen the last edit"))
    lines = table([(f"{name}:", value) for name, value in facts if value])
    return "\n".join([*lines, *_sites(found)])


def _time_left(found: Object, rounds_left: int) -> str:
    is_training = any((c["type"], c["reason"]) == ("Ready", TRAINING) for c in found.get("conditions", ()))
    if not is_training or not (seconds := found.get("secondsPerRound")):
        return ""
    return f"about {timedelta(seconds=round(seconds * max(0, rounds_left)))}, at {seconds:.3g} s a round"


def _problems(found: Object) -> list[str]:
    return [
        line
        for c in found.get("conditions", ())
        if c["type"] == "Degraded"
        for line in c["message"].splitlines()
    ]


def _sites(found: Object) -> list[str]:
    if not (collaborators := found.get("collaborators")):
        return []
    # What the aggregator last said of connections does not outlast the run.
    is_live = found["phase"] in ("Pending", "Running")
    rows = [
        (
            site["name"],
            ("yes" if site["connected"] else "no") if is_live else "-",
            site.get("task", "-"),
            f"{site['lastTask']}: {site['lastOutcome']}" if "lastTask" in site else "-",
            site.get("device", "-"),
        )
        for site in collaborators["sites"]
    ]
    more = collaborators["total"] - len(rows)
    rest = [f"and {more} more; {collaborators['connected']} of all were last connected"] if more else []
    return ["", *table([("SITE", "CONNECTED", "WAITED FOR", "LAST TASK", "DEVICE"), *rows]), *rest]


def _numbers(means: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in list(means.items())[:8])
