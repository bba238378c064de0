"""The operator's copy of the objects it cares about, grouped by the PDCluster they belong to.

Three sources feed it, in any order: watch events, listings, and the answers to the operator's own
writes. The last is why a reconciliation always sees what the previous one did. An object never goes
back to an older version, and a deleted one never returns.

The exception is a listing, which overrules whatever was learned before it began. That only matters
after etcd has been restored from a backup, when versions go back and deleted objects return.

kopf's indexes would not do: they miss the operator's own writes, and keep an object for ever if it
was deleted while its watch was down.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator

from pd_operator.api.names import CLUSTER_LABEL
from pd_operator.kube import kinds
from pd_operator.kube.kinds import Kind, Object

Key = tuple[str, str]
"""A PDCluster's namespace and name."""

REMEMBERED_DELETIONS = 20_000


def version(body: Object) -> int:
    return int(body["metadata"]["resourceVersion"])


class Store:
    def __init__(self, changed: Callable[[Key], None]) -> None:
        self._changed = changed
        self._groups: dict[Key, dict[Kind, dict[str, Object]]] = {}
        self._keys: dict[str, Key] = {}
        self._gone: OrderedDict[str, float] = OrderedDict()
        """For the UID of each removed object, the last version that must not be stored again."""
        self._learned: dict[str, int] = {}
        """For each UID above, the `moment` of the last news of it."""
        self.moment = 0
        """It counts the news. A reader notes it before it asks the API server."""

    def all(self, key: Key, kind: Kind) -> list[Object]:
        return list(self._groups.get(key, {}).get(kind, {}).values())

    def everywhere(self, kind: Kind) -> list[Object]:
        return list(self._within(kind, lambda key: True))

    def get(self, key: Key, kind: Kind, name: str) -> Object | None:
        named = (body for body in self.all(key, kind) if body["metadata"]["name"] == name)
        return max(named, key=version, default=None)

    def put(self, kind: Kind, body: Object, asked_at: int | None = None) -> None:
        """`asked_at` is the `moment` at which a consistent read of the object began."""
        metadata = body["metadata"]
        uid = metadata["uid"]
        former = self._keys.get(uid)
        held = version(self._groups[former][kind][uid]) if former else 0
        if version(body) == held:
            return
        if self._predates(uid, asked_at):
            self._gone.pop(uid, None)
        elif version(body) <= max(held, self._gone.get(uid, 0)):
            return
        owner = metadata.get("labels", {}).get(CLUSTER_LABEL, "")
        key = (metadata["namespace"], metadata["name"] if kind is kinds.CLUSTER else owner)
        if former not in (None, key):
            self._drop(kind, uid)
        metadata.pop("managedFields", None)  # This field is half of a pod's bytes.
        self._groups.setdefault(key, {}).setdefault(kind, {})[uid] = body
        self._keys[uid] = key
        self._note(uid)
        self._changed(key)

    def remove(self, kind: Kind, body: Object, as_of: float | None = None) -> None:
        """Forgets an object that was deleted or lost its labels.

        Only a version after `as_of` can bring it back.
        """
        uid = body["metadata"]["uid"]
        as_of = version(body) if as_of is None else as_of
        if (key := self._keys.get(uid)) and version(self._groups[key][kind][uid]) > as_of:
            return
        self._bury(kind, uid, max(as_of, self._gone.get(uid, 0)))

    def retain(
        self,
        kind: Kind,
        uids: Collection[str],
        as_of: int,
        covers: Callable[[Key], bool],
        asked_at: int | None = None,
    ) -> None:
        """Removes the objects that a listing at version `as_of` covered but did not contain."""
        for body in list(self._within(kind, covers)):
            uid = body["metadata"]["uid"]
            if uid not in uids and (version(body) <= as_of or self._predates(uid, asked_at)):
                self._bury(kind, uid, as_of)

    def _predates(self, uid: str, moment: int | None) -> bool:
        return moment is not None and self._learned.get(uid, 0) <= moment

    def _note(self, uid: str) -> None:
        self.moment += 1
        self._learned[uid] = self.moment

    def _bury(self, kind: Kind, uid: str, as_of: float) -> None:
        self._gone[uid] = as_of
        self._note(uid)
        if len(self._gone) > REMEMBERED_DELETIONS:
            oldest, _ = self._gone.popitem(last=False)
            if oldest not in self._keys:
                del self._learned[oldest]
        self._drop(kind, uid)

    def _within(self, kind: Kind, covers: Callable[[Key], bool]) -> Iterator[Object]:
        for key in filter(covers, self._groups):
            yield from self.all(key, kind)

    def _drop(self, kind: Kind, uid: str) -> None:
        if key := self._keys.pop(uid, None):
            group = self._groups[key]
            del group[kind][uid]
            if not group[kind]:
                del group[kind]
            if not group:
                del self._groups[key]
            self._changed(key)
