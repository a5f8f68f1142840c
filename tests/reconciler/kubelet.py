"""Plays the scheduler and the kubelets: it writes what they would, for pods that do not run."""

from datetime import UTC, datetime

from fedkeel.process import Exit

DIGEST = f"sha256:{'ab' * 32}"


def stamp():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def site_of(child):
    return child["metadata"]["labels"].get("fedkeel.io/site")


def container(name, **state):
    is_ready = "running" in state
    return {
        "name": name,
        "image": "i",
        "imageID": f"r.example/i@{DIGEST}",
        "ready": is_ready,
        "restartCount": 0,
        "state": state,
    }


def ended(name, code, reason="Error", message=""):
    return container(
        name, terminated={"exitCode": code, "reason": reason, "message": message, "finishedAt": stamp()}
    )


def conditions(**states):
    return [{"type": kind, "status": str(holds)} for kind, holds in states.items()]


class Kubelet:
    def __init__(self, client, prefix):
        self._client, self._prefix = client, prefix
        self.node = self.add_node("first")
        """Where new pods go."""
        self.left_pending = set()
        """The sites whose new pods are left to the test. None is the aggregator."""
        self.cannot_end = set()
        """The names of the pods that stay when they are deleted."""
        self._dead = set()

    def add_node(self, name):
        self._client.create(
            "nodes", name := f"{self._prefix}-{name}", status={"conditions": conditions(Ready=True)}
        )
        return name

    def tick(self):
        for pod in self._client.get("pods"):
            if pod["spec"].get("nodeName") in self._dead or pod["metadata"]["name"] in self.cannot_end:
                continue
            if "deletionTimestamp" in pod["metadata"]:
                if pod["status"]["phase"] in ("Pending", "Running"):
                    self.end(pod, Exit.TERMINATED)
                self._client.delete(f"pods/{pod['metadata']['name']}", gracePeriodSeconds=0)
            elif pod["status"]["phase"] == "Pending" and site_of(pod) not in self.left_pending:
                self.start(pod)

    def start(self, pod):
        if self.bind(pod):
            running = [
                container(spec["name"], running={"startedAt": stamp()}) for spec in pod["spec"]["containers"]
            ]
            ready = conditions(Ready=True, ContainersReady=True)
            self.write(pod, phase="Running", conditions=ready, containerStatuses=running)

    def bind(self, pod):
        """Return whether it has a node now."""
        name = pod["metadata"]["name"]
        return "nodeName" in pod["spec"] or self._client.create(
            f"pods/{name}/binding", name, target={"name": self.node}
        )

    def write(self, pod, **status):
        self._client.patch(f"pods/{pod['metadata']['name']}/status", status=status)

    def end(self, pod, code, *, said=None, **ending):
        """End its first container, and so the pod. `said` is what the kubelet adds to the pod's status."""
        status = {
            "phase": "Failed" if code else "Succeeded",
            "conditions": conditions(Ready=False, ContainersReady=False),
        }
        statuses = [ended(pod["spec"]["containers"][0]["name"], code, **ending)]
        self.write(pod, containerStatuses=statuses, **status | (said or {}))

    def fail_probe(self, pod):
        statuses = [status | {"ready": False} for status in pod["status"]["containerStatuses"]]
        unready = conditions(Ready=False, ContainersReady=False)
        dated = [condition | {"lastTransitionTime": stamp()} for condition in unready]
        self.write(pod, conditions=dated, containerStatuses=statuses)

    def cannot_place(self, pod, verdict):
        self.write(pod, conditions=[{"type": "PodScheduled", "status": "False", "message": verdict}])

    def warn(self, subject, kind, reason, message):
        meta = subject["metadata"]
        involved = {"kind": kind, **{key: meta[key] for key in ("name", "namespace", "uid")}}
        event = {"involvedObject": involved, "type": "Warning", "reason": reason, "message": message}
        self._client.create("events", f"{meta['name']}.{reason.lower()}", lastTimestamp=stamp(), **event)

    def kill_node(self):
        """Write what the node controller does when a node falls silent. New pods go to another."""
        dead, self.node = self.node, self.add_node(f"spare-{len(self._dead)}")
        self._dead.add(dead)
        self._client.patch(f"nodes/{dead}/status", status={"conditions": conditions(Ready="Unknown")})
        for pod in self._client.get("pods"):
            if pod["spec"].get("nodeName") == dead and pod["status"]["phase"] == "Running":
                self.write(pod, conditions=conditions(Ready=False, ContainersReady=True))
        return dead
