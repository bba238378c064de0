"""Whatever order news arrives in, the store never goes back in time."""

from itertools import permutations

from pd_operator.kube import kinds
from pd_operator.kube.store import Store

KEY = ("team", "chat")


def pod(version, uid="one", cluster="chat"):
    metadata = {"namespace": "team", "name": "pod", "uid": uid, "resourceVersion": str(version)}
    return {"metadata": {**metadata, "labels": {"pdcluster.dev/cluster": cluster}}}


def test_the_newest_version_stays_and_only_news_wakes_the_cluster():
    woken = []
    store = Store(woken.append)
    for version in (9, 10, 10, 9):
        store.put(kinds.POD, pod(version))
    assert store.all(KEY, kinds.POD) == [pod(10)] and woken == [KEY, KEY]


def test_a_deleted_object_is_gone_in_any_order_of_arrival():
    news = [(Store.put, 1), (Store.put, 2), (Store.remove, 3)]
    for order in permutations(news):
        store = Store(lambda key: None)
        for method, version in order:
            method(store, kinds.POD, pod(version))
        assert store.all(KEY, kinds.POD) == []


def test_an_object_that_lost_its_labels_returns_with_them():
    for order in permutations([(Store.put, 1), (Store.remove, 2), (Store.put, 3)]):
        store = Store(lambda key: None)
        for method, version in order:
            method(store, kinds.POD, pod(version))
        assert store.all(KEY, kinds.POD) == [pod(3)]


def test_a_listing_removes_what_it_lacks_but_not_what_is_newer_or_out_of_its_scope():
    store = Store(lambda key: None)
    listed, missed, newer = pod(1, "listed"), pod(2, "missed"), pod(8, "newer")
    elsewhere = pod(3, "elsewhere", cluster="other")
    for body in (listed, missed, newer, elsewhere):
        store.put(kinds.POD, body)
    store.retain(kinds.POD, {"listed"}, 5, lambda key: key == KEY)
    store.put(kinds.POD, pod(4, "missed"))
    assert store.all(KEY, kinds.POD) == [listed, newer]
    assert store.all(("team", "other"), kinds.POD) == [elsewhere]


def test_a_relabelled_object_moves_and_wakes_both_clusters():
    woken = []
    store = Store(woken.append)
    store.put(kinds.POD, pod(1))
    store.put(kinds.POD, pod(2, cluster="other"))
    assert store.all(KEY, kinds.POD) == [] and woken == [KEY, KEY, ("team", "other")]


def test_a_listing_does_not_overrule_what_arrived_after_it_began():
    store = Store(lambda key: None)
    store.put(kinds.POD, pod(1, "deleted"))
    began = store.moment
    news = [pod(7, "edited"), pod(8, "created")]
    for body in news:
        store.put(kinds.POD, body)
    store.remove(kinds.POD, pod(9, "deleted"))
    for body in pod(2, "edited"), pod(1, "deleted"):
        store.put(kinds.POD, body, began)
    store.retain(kinds.POD, {"edited", "deleted"}, 5, lambda key: True, began)
    assert store.all(KEY, kinds.POD) == news
