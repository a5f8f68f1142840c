"""One Federation in a namespace of its own, and a reconciler that has the chart's rights and no others."""

import asyncio
import json
import time
import uuid
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from click.testing import CliRunner
from kubernetes.aio.config import new_client_from_config

from fedkeel.status.live import TRAINING, WAITING_FOR_SITES, Collaborators, Metrics, RunStatus, SiteStatus
from fedkeel_operator import plugin
from fedkeel_operator.controller.api import Api
from fedkeel_operator.controller.reconcile import Reconciler
from fedkeel_operator.manifests.defaults import Defaults
from fedkeel_operator.manifests.status import Images
from tests.builders import manifest
from tests.cluster.kube import RELEASE, Namespace
from tests.reconciler.client import Client
from tests.reconciler.control_plane import rendered_chart
from tests.reconciler.kubelet import Kubelet, site_of

IMAGES = Images(aggregator="small", collaborator="torch")


class PlayedLink:
    """Stands in for the connection to an aggregator, and says what the test has it say."""

    def __init__(self, world, authority):
        self._world, self.authority = world, authority

    def status_for(self, generation):
        return self._world.said and self._world.said.model_copy(update={"generation": generation})

    async def release(self):
        self._world.is_released = True

    async def close(self):
        self._world.closed_links += 1


class World:
    def __init__(self, kubeconfig):
        self.name, self._kubeconfig = f"test-{uuid.uuid4().hex[:8]}", kubeconfig
        self.client, self.namespace = Client(kubeconfig, self.name), Namespace(self.name, kubeconfig)
        restricted = {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        self.client.create("namespaces", self.name, metadata=restricted)
        self.kubelet = Kubelet(self.client, self.name)
        self.said, self.is_released = None, False
        self.closed_links = 0
        self.attendances = {}
        self.run, self._close_loop = (runner := asyncio.Runner()).run, runner.close
        self._ahead, self._defaults, self._reconcilers = timedelta(), Defaults(IMAGES, 5), {}
        self.api = self._sign_in(f"{RELEASE}-operator")

    def close(self):
        self.run(self.api.close())
        self._close_loop()

    def restart_operator(self, **settings):
        self._defaults, self._reconcilers = replace(self._defaults, **settings), {}

    def give_the_operator_only_roles(self):
        only_roles = (f"--set=watchNamespaces={{{self.name}}}", "--show-only=templates/rbac.yaml")
        chart = rendered_chart("tenant", *only_roles, "--set=serviceAccount.create=false")
        self.namespace.apply(chart)
        self.run(self.api.close())
        self.api = self._sign_in("tenant-operator")

    def federate(self, name="test", sites="a", **options):
        self.client.apply(f"federations/{name}", manifest(name, sites, **options))

    def edit(self, name="test", **spec):
        self.client.patch(f"federations/{name}", spec=spec)

    def start(self, sites="a", round=1, **options):
        """Return when every pod runs, and the status shows `round`."""
        self.federate(sites=sites, **{"rounds": 9, **options})
        self.until(
            lambda: len(jobs := self.get("jobs")) > 0 and all(job["status"].get("ready") for job in jobs)
        )
        self.commit(round)

    def commit(self, round, absent=()):
        self.say(round=round, absent=absent)
        self.until(lambda: self.status().get("round") == round)

    def finish(self, phase="Succeeded", **said):
        self.say(
            phase=phase, reason=phase, message=f"It has {phase.lower()}", round=self.status()["round"], **said
        )
        self.until(lambda: self.status()["phase"] == phase)

    def end_pods(self):
        for pod in self.get("pods"):
            if pod["status"]["phase"] == "Running":
                self.kubelet.end(pod, 0)
        self.until(lambda: all(job["status"].get("completionTime") for job in self.get("jobs")))

    def say(self, absent=(), **said):
        names = [entry["name"] for entry in self.get("federations")[0]["spec"].get("collaborators", ())]
        sites = [SiteStatus(name=name, connected=name not in absent) for name in names]
        everyone = Collaborators(total=len(sites), connected=len(sites) - len(absent), sites=sites)
        reason, message = (WAITING_FOR_SITES, "Waiting") if absent else (TRAINING, "Training")
        usual = {
            "generation": 0,
            "phase": "Running",
            "reason": reason,
            "message": message,
            "metrics": Metrics(),
        }
        self.said = RunStatus(**{**usual, "collaborators": everyone, **said})

    def step(self, seconds=0, name="test"):
        """Put the clock forward, and make one pass."""
        self._ahead += timedelta(seconds=seconds)
        if name not in self._reconcilers:
            self._reconcilers[name] = Reconciler(
                self.api,
                self._defaults,
                self.attendances,
                self.name,
                name,
                lambda: None,
                lambda _, ca, __: PlayedLink(self, ca),
            )
        return self.run(self._reconcilers[name].reconcile(datetime.now(UTC) + self._ahead))

    def until(self, condition, seconds=0, name="test"):
        """Make passes until the condition holds, `seconds` apart by the reconciler's clock."""
        deadline = time.monotonic() + 40
        while True:
            self.kubelet.tick()
            self.step(seconds, name)
            if value := condition():
                return value
            assert time.monotonic() < deadline, "the condition is still false"
            # The Job controller takes a second to act on what has become of a pod.
            time.sleep(0.4)

    def get(self, what):
        return self.client.get(what)

    def status(self, name="test"):
        return self.get(f"federations/{name}")["status"]

    def condition(self, kind):
        return next(condition for condition in self.status()["conditions"] if condition["type"] == kind)

    def degradation(self):
        return self.condition("Degraded")["message"]

    def events(self, reason):
        events = [event for event in self.get("events") if event["involvedObject"]["kind"] == "Federation"]
        return [event["message"] for event in events if event["reason"] == reason]

    def assert_reported(self, reason, *texts):
        """It is in Degraded, and in an Event."""
        self.until(lambda: self.events(reason), seconds=5)
        for text in texts:
            assert text in self.degradation()
            assert text in self.events(reason)[0]

    def job(self, site):
        return next((job for job in self.get("jobs") if site_of(job) == site), None)

    def job_uid(self, site):
        return (job := self.job(site)) and job["metadata"]["uid"]

    def pods(self, site):
        return [pod for pod in self.get("pods") if site_of(pod) == site]

    def pod(self, site, phase="Running"):
        """Wait for the pod of the site's present Job."""

        def is_it(pod):
            is_owned = pod["metadata"]["ownerReferences"][0]["uid"] == self.job_uid(site)
            return is_owned and pod["status"]["phase"] == phase and "deletionTimestamp" not in pod["metadata"]

        return self.until(lambda: next(filter(is_it, self.pods(site)), None))

    def wait_for_a_new_job(self, site, old_uid, seconds=0):
        self.until(lambda: self.job_uid(site) not in (None, old_uid), seconds)
        self.until(lambda: self.job(site)["status"].get("ready"))

    def uids(self, what):
        return {found["metadata"]["name"]: found["metadata"]["uid"] for found in self.get(what)}

    def bind_claims(self):
        for claim in self.get("persistentvolumeclaims"):
            bound = {"phase": "Bound", "capacity": claim["spec"]["resources"]["requests"]}
            self.client.patch(f"persistentvolumeclaims/{claim['metadata']['name']}/status", status=bound)

    def plugin(self, *words, expect=0, given=None):
        flags = [f"--kubeconfig={self._kubeconfig}", f"--namespace={self.name}"]
        done = CliRunner().invoke(plugin.commands, [*map(str, words), *flags], given, catch_exceptions=False)
        assert done.exit_code == expect, done.output
        return done.output

    def describe(self):
        parts = [found["status"] for what in ("federations", "jobs") for found in self.get(what)]
        parts += [(pod["metadata"]["name"], pod["status"]["phase"]) for pod in self.get("pods")]
        return "\n".join(
            map(json.dumps, [*parts, *((e["reason"], e["message"]) for e in self.get("events"))])
        )

    def _sign_in(self, user):
        return Api(self.run(new_client_from_config(str(self._kubeconfig), user)))
