"""An administrator's calls to the API server, which cost far less than starting kubectl."""

import json

import urllib3

_PATHS = {
    "federations": "apis/fedkeel.io/v1alpha1",
    "consortiums": "apis/fedkeel.io/v1alpha1",
    "invitations": "apis/fedkeel.io/v1alpha1",
    "deployments": "apis/apps/v1",
    "jobs": "apis/batch/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "storageclasses": "apis/storage.k8s.io/v1",
}
_OF_THE_CLUSTER = ("namespaces", "nodes", "storageclasses")


class Client:
    """`what` is a resource's plural, with a name and a subresource after slashes."""

    def __init__(self, kubeconfig, namespace):
        config = json.loads(kubeconfig.read_text())
        cluster, token = config["clusters"][0]["cluster"], config["users"][0]["user"]["token"]
        self._server, self._namespace = cluster["server"], namespace
        self._headers = {"Authorization": f"Bearer {token}"}
        self._pool = urllib3.PoolManager(ca_certs=cluster["certificate-authority"])

    def get(self, what):
        """A list, an object, or None."""
        found = self._call("GET", what)
        return found and found.get("items", found)

    def create(self, what, name, **content):
        content["metadata"] = {"name": name, **content.get("metadata", {})}
        return self._call("POST", what, content)

    def apply(self, what, document):
        return self._call(
            "PATCH", f"{what}?fieldManager=test&force=true", document, "application/apply-patch+yaml"
        )

    def patch(self, what, **changes):
        return self._call("PATCH", what, changes, "application/merge-patch+json")

    def delete(self, what, **options):
        return self._call("DELETE", what, {"propagationPolicy": "Background", **options})

    def _call(self, method, what, body=None, content_type="application/json"):
        resource = what.partition("/")[0]
        scope = "" if resource in _OF_THE_CLUSTER else f"namespaces/{self._namespace}/"
        url = f"{self._server}/{_PATHS.get(resource, 'api/v1')}/{scope}{what}"
        headers = self._headers | {"Content-Type": content_type}
        response = self._pool.request(method, url, body=body and json.dumps(body), headers=headers)
        # A pod may be deleted while it is being bound.
        if response.status == 404 or (response.status == 409 and what.endswith("/binding")):
            return None
        assert response.status < 300, response.data.decode()
        return response.json()
