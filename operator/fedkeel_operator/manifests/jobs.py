"""Builds the Jobs of the aggregator and the sites, each with the objects that it mounts."""

import contextlib
from collections.abc import Sequence, Set
from dataclasses import dataclass

from fedkeel import logs
from fedkeel.pki.authority import Authority
from fedkeel.process import Exit
from fedkeel.spec.learner import LearnerSpec
from fedkeel.spec.members import Member, members
from fedkeel.spec.parties import sets_pods
from fedkeel.spec.pods import IMAGE_FILE_VARIABLE, WITHOUT_STORAGE_VARIABLE
from fedkeel.spec.schema import GROUP, Federation
from fedkeel_operator.manifests import claims, gathering, names, network
from fedkeel_operator.manifests.defaults import Defaults
from fedkeel_operator.manifests.members_note import MEMBERS_ANNOTATION, MembersNote
from fedkeel_operator.manifests.names import AGGREGATOR, COLLABORATOR, Object
from fedkeel_operator.manifests.pods import container_named, default_resources, pod_template
from fedkeel_operator.manifests.reader import reader_annotations
from fedkeel_operator.manifests.scratch import scratch_overlay
from fedkeel_operator.manifests.secrets import authority_secret_name, credentials_secret_name

INPUTS_ANNOTATION = f"{GROUP}/inputs"
"""A digest of what the user decides about a Job. The Job is replaced when it changes.

It leaves out what the operator decides, so that upgrading the operator replaces no Job.
"""
PULL_ANNOTATION = f"{GROUP}/pull"
"""A digest of the images and pull secrets. A Job that cannot pull is replaced when they change."""
GENERATION_ANNOTATION = f"{GROUP}/generation"
RUN_ANNOTATION = f"{GROUP}/run-id"
IMAGE_ANNOTATION = f"{GROUP}/image"
"""The digest of the image that a site's pod runs. The pod reads it from here, having no other source."""
MANIFEST_ANNOTATION = f"{GROUP}/manifest"
"""The ConfigMap that is deleted with this Job when the Job is replaced."""

_CREDENTIALS_PATH = "/etc/fedkeel/tls"
_AUTHORITY_PATH = "/etc/fedkeel/ca"
_MANIFEST_PATH = "/etc/fedkeel/manifest"
_IMAGE_PATH = "/etc/fedkeel/image"
_STATE_PATH = "/var/lib/fedkeel/state"
_CODE_PATH = "/opt/fedkeel/code"


@dataclass(frozen=True)
class Workload:
    """A Job of one site or of the aggregator, with the objects that have to exist before it."""

    site: str | None
    """The site's name, or None for the aggregator."""
    job: Object
    mounted: list[Object]
    """Its claims and ConfigMaps. The Secret with its certificate is left to the controller to issue."""


def workloads(
    federation: Federation, authority: Authority, defaults: Defaults, origin: str
) -> list[Workload]:
    """Build the aggregator's workload, and then those of the sites that are not external.

    A site of several pods has two: the usual one for its first pod, and one for the others.
    `origin` is the identity under which the run began.
    """
    inside = [member for member in members(federation.spec).values() if not member.entry.external]
    sites = [_collaborator(federation, authority, defaults, origin, member) for member in inside]
    without_storage = {
        member.entry.name
        for member, site in zip(inside, sites, strict=True)
        if keeps_state_in_its_pod(site.job)
    }
    other_pods = [_other_pods(federation, defaults, member) for member in inside if member.entry.other_pods]
    return [_aggregator(federation, authority, defaults, origin, without_storage), *sites, *other_pods]


def keeps_state_in_its_pod(job: Object) -> bool:
    """Say whether a site's state lies on a volume that is deleted with its pod.

    This looks at the finished Job, because a user's template may mount any volume there. A malformed
    template gives False, and is left for the API server to reject.
    """
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        template = job["spec"]["template"]
        mounts = container_named(COLLABORATOR, template)["volumeMounts"]
        used = [mount["name"] for mount in mounts if mount["mountPath"] == _STATE_PATH]
        volumes = [volume for volume in template["spec"]["volumes"] if volume["name"] in used]
        return any("emptyDir" in volume or "ephemeral" in volume for volume in volumes)
    return False


def mounts_secret(job: Object, name: str) -> bool:
    """Say whether the Job has a volume from this Secret.

    A malformed template gives False, and is left for the API server to reject.
    """
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        volumes = job["spec"]["template"]["spec"]["volumes"]
        return any(volume.get("secret", {}).get("secretName") == name for volume in volumes)
    return False


def _aggregator(
    federation: Federation, authority: Authority, defaults: Defaults, origin: str, without_storage: Set[str]
) -> Workload:
    """Build the aggregator's workload. `without_storage` names the sites that lose state with their pod."""
    spec = federation.spec
    url = claims.results_url(federation)
    note = MembersNote.of(federation)
    noted = {MEMBERS_ANNOTATION: note.to_json()} if note else {}
    manifest = _manifest_config_map(federation, *noted.values())
    manifest_name = manifest["metadata"]["name"]
    arguments = ["--store-url", url] if url else ["--store", claims.STORE_PATH]
    arguments += ["--credentials", _CREDENTIALS_PATH]
    arguments += ["--listen", f"[::]:{network.GRPC_PORT}"]
    arguments += ["--linger-seconds", str(defaults.linger_seconds)]
    # This host means both IP families. With "::", an aggregator of the first release would need IPv6.
    arguments += ["--metrics-listen", "0.0.0.0", str(network.METRICS_PORT)]
    mounts = {"fedkeel-tls": _credentials_mount(federation, authority, None)}
    if spec.runs_code_in_aggregator or (spec.initial_model and spec.initial_model.may_lie_with_the_code):
        code_arguments, code_mount = _code(spec.learner)
        arguments += code_arguments
        mounts |= code_mount
    mounts["fedkeel-manifest"] = (_MANIFEST_PATH, {"configMap": {"name": manifest_name}})
    if spec.certificate_seconds:
        arguments += ["--authority", _AUTHORITY_PATH]
        secret = {"secret": {"secretName": authority_secret_name(federation)}}
        mounts["fedkeel-ca"] = (_AUTHORITY_PATH, secret)
    if not url:
        claim = {"persistentVolumeClaim": {"claimName": claims.results_claim_name(federation)}}
        mounts["fedkeel-store"] = (claims.STORE_PATH, claim)

    image = _aggregator_image(federation, defaults)
    container = {
        "name": AGGREGATOR,
        "image": image,
        "command": ["fedkeel", "aggregator", f"{_MANIFEST_PATH}/federation.json"],
        "args": arguments,
        "ports": [
            {"name": "tls", "containerPort": network.GRPC_PORT},
            {"name": "metrics", "containerPort": network.METRICS_PORT},
        ],
    }
    scrape = {"prometheus.io/scrape": "true", "prometheus.io/port": str(network.METRICS_PORT)}
    variable = {"name": WITHOUT_STORAGE_VARIABLE, "value": " ".join(sorted(without_storage))}
    own = {
        "metadata": {"annotations": scrape},
        "spec": {"containers": [{"name": AGGREGATOR, "env": [variable]}]},
    }
    overlays = [own, scratch_overlay(spec), spec.aggregator.pod_template]
    template = _template(federation, defaults, None, container, mounts, overlays)
    ours = container_named(AGGREGATOR, template)
    sources = ours.get("envFrom", [])
    if spec.storage.secret_name and isinstance(sources, list):
        ours["envFrom"] = [*sources, {"secretRef": {"name": spec.storage.secret_name}}]

    inputs = [authority.fingerprint, federation.metadata.generation]
    # An edit of `storage` does not count as a new generation, but a pod's volumes cannot change.
    if spec.storage.scratch_size:
        inputs.append(spec.storage.scratch_size)
    inputs += noted.values()
    labels = spec.aggregator.job_labels or {}
    job = _job(federation, names.aggregator_name(federation), None, template, inputs, labels)
    job["metadata"]["annotations"] |= {MANIFEST_ANNOTATION: manifest_name, **noted}
    credentials = ours if url else {}
    annotations = reader_annotations(image, spec.aggregator.pod_template, template, credentials)
    return Workload(None, job, [manifest, claims.results(federation, origin, annotations)])


def _aggregator_image(federation: Federation, defaults: Defaults) -> str:
    spec = federation.spec
    if spec.aggregator.image:
        return spec.aggregator.image
    # An aggregator that runs the user's code gets the learner's image, which has that code's packages.
    if spec.runs_code_in_aggregator:
        return spec.learner.image or defaults.images.collaborator
    return defaults.images.aggregator


def _manifest_config_map(federation: Federation, *unique_to: object) -> Object:
    """Build the ConfigMap from which the aggregator reads the Federation.

    Each generation has its own, because a kubelet may serve a changed ConfigMap's old content for a while.
    `unique_to` is whatever else can change the content.
    """
    meta = federation.metadata
    name = names.child_name(federation, "manifest", meta.uid, meta.generation, *unique_to)
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": names.metadata(federation, name),
        "immutable": True,
        "data": {"federation.json": federation.to_json()},
    }


def _collaborator(
    federation: Federation, authority: Authority, defaults: Defaults, origin: str, member: Member
) -> Workload:
    learner = federation.spec.learner
    site = member.name
    claim = claims.state_claim(federation, origin, site)
    state: Object = {"emptyDir": {}}
    if claim:
        state = {"persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}}
    digest = {"fieldPath": f"metadata.annotations['{IMAGE_ANNOTATION}']"}
    mounts = {
        "fedkeel-tls": _credentials_mount(federation, authority, site),
        "fedkeel-state": (_STATE_PATH, state),
        "fedkeel-image": (_IMAGE_PATH, {"downwardAPI": {"items": [{"path": "digest", "fieldRef": digest}]}}),
    }
    code_arguments, code_mount = _code(learner)
    mounts |= code_mount
    container: Object = {
        "name": COLLABORATOR,
        "image": learner.image or defaults.images.collaborator,
        "command": ["fedkeel", "collaborator"],
        "args": [
            *("--site", site, "--aggregator", network.aggregator_address(federation)),
            *("--credentials", _CREDENTIALS_PATH),
            *_learner_arguments(learner),
            *("--state-dir", _STATE_PATH, "--cache-dir", "/tmp/cache"),
            *code_arguments,
        ],
    }
    overlays = [learner.pod_template, member.entry.pod_template]
    variable = {"name": IMAGE_FILE_VARIABLE, "value": f"{_IMAGE_PATH}/digest"}
    own = {"spec": {"containers": [{"name": COLLABORATOR, "env": [variable]}]}}
    layers = [own, *overlays]
    inputs: list[object] = [authority.fingerprint, learner.image, overlays]
    pods = member.entry.pods or 1
    if sets_pods(federation.spec.collaborators):
        container["args"] += ["--pods", str(pods)]
    if member.entry.pods:
        inputs.append(pods)
    if pods > 1:
        layers.append(gathering.group_overlay(federation, site, pods, names.FIRST))
    template = _template(federation, defaults, site, container, mounts, layers)
    if pods > 1:
        gathering.add_probe(template, pods)
    name = names.child_name(federation, site, COLLABORATOR)
    job = _job(federation, name, site, template, inputs, _job_labels(learner, member))
    return Workload(site, job, [claim] if claim else [])


def _other_pods(federation: Federation, defaults: Defaults, member: Member) -> Workload:
    """Build the Indexed Job of the pods that a site has besides its first.

    The first pod cannot be in this Job, because all pods of a Job have the same volumes. Its certificate
    would reach every node, and its state would need a claim that several nodes can mount.
    """
    learner = federation.spec.learner
    site = member.name
    code_arguments, mounts = _code(learner)
    container = {
        "name": COLLABORATOR,
        "image": learner.image or defaults.images.collaborator,
        "command": ["fedkeel", "pod"],
        "args": [
            *("--site", site, "--first-pod", network.first_pod_host(federation, site)),
            *("--index", "$(JOB_COMPLETION_INDEX)"),
            *_learner_arguments(learner),
            *code_arguments,
        ],
    }
    overlays = [learner.pod_template, member.entry.pod_template]
    count = member.entry.other_pods
    group = gathering.group_overlay(federation, site, count + 1, names.OTHER)
    # A user's sidecar may mount the first pod's own volumes, so their names have to exist here too.
    first_only = ("fedkeel-tls", "fedkeel-state", "fedkeel-image")
    blanks: list[Object] = [{"name": name, "emptyDir": {}} for name in first_only]
    own = {"spec": {"volumes": blanks}}
    template = _template(federation, defaults, site, container, mounts, [*overlays, own, group])
    _remove_state_mount(template)
    inputs = [learner.image, overlays, member.entry.pods]
    name = names.other_pods_name(federation, site)
    labels = _job_labels(learner, member) | {names.POD_LABEL: names.OTHER}
    job = _job(federation, name, site, template, inputs, labels)
    job["spec"] |= {"completionMode": "Indexed", "completions": count, "parallelism": count}
    return Workload(site, job, [])


def _remove_state_mount(template: Object) -> None:
    """Remove a mount that the user has given for the site's state, and its volume if nothing else uses that.

    A malformed template stays as it is, and is left for the API server to reject.
    """
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        spec = template["spec"]
        ours = container_named(COLLABORATOR, template)
        unused = {mount["name"] for mount in ours["volumeMounts"] if mount["mountPath"] == _STATE_PATH}
        ours["volumeMounts"] = [mount for mount in ours["volumeMounts"] if mount["mountPath"] != _STATE_PATH]
        for container in (*spec["containers"], *spec.get("initContainers", ())):
            unused -= {mount["name"] for mount in container.get("volumeMounts", ())}
        spec["volumes"] = [volume for volume in spec["volumes"] if volume["name"] not in unused]


def _learner_arguments(learner: LearnerSpec) -> list[str]:
    # The site expands $(NAME) in a command itself, so $$ hides that from the kubelet.
    return [argument.replace("$", "$$") for argument in learner.code_arguments]


def _job_labels(learner: LearnerSpec, member: Member) -> dict[str, str]:
    return (learner.job_labels or {}) | (member.entry.job_labels or {})


def _template(
    federation: Federation,
    defaults: Defaults,
    site: str | None,
    container: Object,
    mounts: dict[str, tuple[str, Object]],
    overlays: list[Object],
) -> Object:
    """Build a pod template around our container. The chart's settings apply first, then the overlays."""
    name = federation.metadata.name
    role = container["name"]
    variables = {logs.FEDERATION_VARIABLE: name, logs.FORMAT_VARIABLE: defaults.log_format}
    logging = {"name": role, "env": [{"name": key, "value": value} for key, value in variables.items()]}
    layers = [defaults.overlay, {"spec": {"containers": [logging]}}, *overlays]
    sized = container | {"resources": default_resources(role, defaults.resources_of(role), overlays)}
    sized |= defaults.pull_policy_of(container["image"])
    return pod_template(sized, mounts, names.labels(name, role, site), layers)


def _code(learner: LearnerSpec) -> tuple[list[str], dict[str, tuple[str, Object]]]:
    """Return the arguments and the mounts that lead a container to the user's code.

    Without a ConfigMap, the image's working folder takes the place of the folder that holds the manifest.
    """
    if learner.code is None:
        return ["--code", "."], {}
    return ["--code", _CODE_PATH], {
        "fedkeel-code": (_CODE_PATH, {"configMap": {"name": learner.code.config_map}})
    }


def _credentials_mount(federation: Federation, authority: Authority, site: str | None) -> tuple[str, Object]:
    return _CREDENTIALS_PATH, {"secret": {"secretName": credentials_secret_name(federation, authority, site)}}


def _job(
    federation: Federation,
    name: str,
    site: str | None,
    template: Object,
    inputs: Sequence[object],
    labels: dict[str, str],
) -> Object:
    container = COLLABORATOR if site else AGGREGATOR

    def exits(action: str, code: Exit) -> Object:
        return {
            "action": action,
            "onExitCodes": {"containerName": container, "operator": "In", "values": [code]},
        }

    meta = names.metadata(federation, name, site)
    annotations = {
        INPUTS_ANNOTATION: names.digest(*inputs, *sorted(labels.items())),
        GENERATION_ANNOTATION: str(federation.metadata.generation),
        RUN_ANNOTATION: federation.spec.run_id or "",
    }
    image = container_named(container, template).get("image")
    # Read the spec only if the image was found in it, because a user's template may be malformed.
    secrets = template["spec"].get("imagePullSecrets") if image else None
    annotations[PULL_ANNOTATION] = names.digest(image, secrets)
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": meta | {"labels": labels | meta["labels"], "annotations": annotations},
        "spec": {
            "backoffLimit": 1_000_000,
            "podFailurePolicy": {
                "rules": [
                    {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                    exits("Ignore", Exit.TERMINATED),
                    exits("FailJob", Exit.FATAL),
                ]
            },
            "template": template,
        },
    }
