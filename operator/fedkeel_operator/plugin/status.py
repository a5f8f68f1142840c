"""The command `status`, which shows how a run stands."""

from datetime import timedelta

import click

from fedkeel.status.live import FINAL_PHASES, TRAINING
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import UNSEEN, planned_rounds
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
    """Return the text to print: a line for each fact that has a value, and then a table of the sites."""
    meta = federation["metadata"]
    rounds = planned_rounds(federation["spec"])
    found = federation.get("status", UNSEEN)
    done = found.get("round", 0)
    facts = [
        ("Federation", f"{meta['namespace']}/{meta['name']}"),
        ("Consortium", federation["spec"].get("consortium")),
        ("Run", found.get("runId")),
        ("Phase", found.get("phase", "Pending")),
        ("Progress", _progress(done, rounds)),
        ("Time left", _time_left(found, rounds - done) if rounds else ""),
        ("Now", found["message"]),
    ]
    for task, means in sorted(found.get("metrics", {}).items()):
        facts.append((task.capitalize(), _numbers(means)))
    if best := found.get("best"):
        facts.append(("Best", f"{best['metric']} {best['value']:.4g}, in round {best['round']}"))
    if "epsilon" in found:
        is_by_site = federation["spec"].get("privacy", {}).get("mode") == "Record"
        facts.append(("Largest epsilon" if is_by_site else "Epsilon", f"{found['epsilon']:.4g}"))
    if storage := found.get("storage"):
        facts.append(("Results", storage.get("url") or f"claim {storage['claimName']}"))
    facts += [("Problem", line) for line in _problems(found) if line != found["message"]]
    facts += [("Warning", warning) for warning in found.get("warnings", ())]
    if found["observedGeneration"] not in (0, meta["generation"]):
        facts.append(("Warning", "The operator has not yet seen the last edit"))
    lines = table([(f"{name}:", value) for name, value in facts if value])
    return "\n".join([*lines, *_approvals(found), *_sites(found)])


def _progress(done: int, rounds: int | None) -> str:
    if rounds is None:
        return f"round {done}" if done else ""
    filled = min(_BAR_CHARS, _BAR_CHARS * done // rounds)
    return f"[{'#' * filled:.<{_BAR_CHARS}}] round {done} of {rounds}"


def _time_left(found: Object, rounds_left: int) -> str:
    is_training = any((c["type"], c["reason"]) == ("Ready", TRAINING) for c in found.get("conditions", ()))
    seconds = found.get("secondsPerRound")
    if not is_training or not seconds:
        return ""
    return f"about {timedelta(seconds=round(seconds * max(0, rounds_left)))}, at {seconds:.3g} s a round"


def _problems(found: Object) -> list[str]:
    return [
        line
        for c in found.get("conditions", ())
        if c["type"] == "Degraded"
        for line in c["message"].splitlines()
    ]


def _approvals(found: Object) -> list[str]:
    """Return a table of the members' answers, for an unfinished run of a consortium."""
    if not found.get("approvals") or found["phase"] in FINAL_PHASES:
        return []
    rows = [
        (entry["site"], entry["decision"], entry.get("hindrance", "-"), entry.get("reason", "-"))
        for entry in found["approvals"]
    ]
    return ["", *table([("MEMBER", "DECISION", "HINDRANCE", "REASON"), *rows])]


def _sites(found: Object) -> list[str]:
    collaborators = found.get("collaborators")
    if not collaborators:
        return []
    is_live = found["phase"] in ("Pending", "Running")
    sites = collaborators["sites"]
    headings = ["SITE", "CONNECTED", "WAITED FOR", "LAST TASK", "DEVICE"]
    rows = [list(_site_row(site, is_live)) for site in sites]
    if any("epsilon" in site for site in sites):
        headings.append("EPSILON")
        for row, site in zip(rows, sites, strict=True):
            row.append(f"{site['epsilon']:.4g}" if "epsilon" in site else "-")
    lines = ["", *table([tuple(row) for row in (headings, *rows)])]
    if unlisted := collaborators["total"] - len(rows):
        lines.append(f"and {unlisted} more; {collaborators['connected']} of all were last connected")
    return lines


def _site_row(site: Object, is_live: bool) -> tuple[str, ...]:
    # Show connections only while the run is live. After that, the status of each is out of date.
    connected = "-"
    if is_live:
        connected = "yes" if site["connected"] else "no"
    last_task = f"{site['lastTask']}: {site['lastOutcome']}" if "lastTask" in site else "-"
    task = site.get("task", "-")
    if is_live and "transfer" in site:
        task += f" ({site['transfer']})"
    return site["name"], connected, task, last_task, site.get("device", "-")


def _numbers(means: dict[str, float]) -> str:
    # The many values that a confusion matrix gives have slashes in their names, and come last.
    first = sorted(means, key=lambda name: name.count("/"))[:8]
    return ", ".join(f"{name} {means[name]:.4g}" for name in first)
