"""Applies and deletes objects that have an owner, and leaves alone those that belong to someone else."""

from fedkeel_operator.controller.api import Api
from fedkeel_operator.manifests.names import Object


class NameTaken(Exception):
    """An object that belongs to someone else has the name of a child."""

    def __init__(self, wanted: Object) -> None:
        meta = wanted["metadata"]
        owner = meta["ownerReferences"][0]["kind"]
        super().__init__(
            f"a {wanted['kind']} named {meta['name']} exists and is not this {owner}'s; "
            "delete it, or use another name"
        )


async def apply_owned(api: Api, wanted: Object) -> Object:
    """Apply an object if it differs, and return it. Raise NameTaken if one of another owner has its name."""
    meta = wanted["metadata"]
    found = await api.get(wanted["kind"], meta["namespace"], meta["name"])
    if found and not _has_owner(found, meta["ownerReferences"][0]["uid"]):
        raise NameTaken(wanted)
    if found and contains(found, wanted):
        return found
    return await api.apply(wanted)


async def delete_owned(api: Api, kind: str, namespace: str, name: str, owner_uid: str) -> None:
    found = await api.get(kind, namespace, name)
    if found and _has_owner(found, owner_uid):
        await api.delete(kind, namespace, name)


def contains(found: object, wanted: object) -> bool:
    """Say whether `found` has all that `wanted` has. The API server and others add fields of their own."""
    if isinstance(wanted, dict):
        return isinstance(found, dict) and all(contains(found.get(k), v) for k, v in wanted.items())
    if isinstance(wanted, list):
        return isinstance(found, list) and len(found) == len(wanted) and all(map(contains, found, wanted))
    return found == wanted


def _has_owner(found: Object, uid: str) -> bool:
    return any(owner["uid"] == uid for owner in found["metadata"].get("ownerReferences", ()))
