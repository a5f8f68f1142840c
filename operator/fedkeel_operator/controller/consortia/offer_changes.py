"""Tells the changes of a Federation that bear on its offers from those that do not, such as a new round."""

from collections.abc import Callable

from fedkeel_operator.manifests.names import Object


class OfferChanges:
    """Wakes a Consortium's worker when one of its Federations has to be offered differently."""

    def __init__(self, wake_consortium: Callable[[str, str], None]) -> None:
        self._wake_consortium = wake_consortium
        self._seen: dict[str, object] = {}
        """By UID, what the offers of each Federation last depended on."""

    def note(self, federation: Object, *, is_deleted: bool) -> None:
        meta = federation["metadata"]
        status = federation.get("status", {})
        before = self._seen.pop(meta["uid"], None)
        place = status.get("consortium")
        if place is None:
            return
        now = (meta["generation"], status.get("phase"), status.get("approvals"), place)
        if not is_deleted:
            self._seen[meta["uid"]] = now
        if is_deleted or now != before:
            self._wake_consortium(meta["namespace"], place["name"])
