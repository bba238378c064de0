"""Templates merge as `kubectl patch` would."""

import copy

import pytest

from pd_operator.kube.build.merge import merge

A, B = {"name": "a", "image": "1"}, {"name": "b", "image": "2"}


@pytest.mark.parametrize(
    ("base", "patch", "expected"),
    [
        ({"m": {"a": 1, "b": 2}}, {"m": {"b": 3, "c": 4}}, {"m": {"a": 1, "b": 3, "c": 4}}),
        ({"m": {"a": 1, "b": 2}}, {"m": {"b": None}}, {"m": {"a": 1}}),
        ({"m": {"a": 1}}, {"m": {"$patch": "replace", "b": 2}}, {"m": {"b": 2}}),
        ({"m": {"a": 1}}, {"m": {"$patch": "delete"}}, {}),
        ({"args": ["x"]}, {"args": ["y"]}, {"args": ["y"]}),
        ({"containers": [A]}, {"containers": [B]}, {"containers": [A, B]}),
        (
            {"containers": [A]},
            {"containers": [{"name": "a", "tty": True}]},
            {"containers": [{**A, "tty": True}]},
        ),
        (
            {"containers": [A, B]},
            {"containers": [{"name": "a", "$patch": "delete"}]},
            {"containers": [B]},
        ),
        ({"containers": [A]}, {"containers": [B, {"$patch": "replace"}]}, {"containers": [B]}),
        (
            {"volumeMounts": [{"name": "a", "mountPath": "/x"}]},
            {"volumeMounts": [{"name": "b", "mountPath": "/x"}]},
            {"volumeMounts": [{"name": "b", "mountPath": "/x"}]},
        ),
        (
            {"volumes": [{"name": "a", "emptyDir": {"medium": "Memory"}}]},
            {"volumes": [{"name": "a", "emptyDir": {"sizeLimit": "1Gi"}}]},
            {"volumes": [{"name": "a", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}}]},
        ),
        (
            {"env": [{"name": "a", "value": "1"}]},
            {"env": [{"name": "a", "valueFrom": {"fieldRef": {}}}]},
            {"env": [{"name": "a", "valueFrom": {"fieldRef": {}}}]},
        ),
    ],
)
def test_merge(base, patch, expected):
    before = copy.deepcopy((base, patch))
    assert merge(base, patch, "template") == expected
    assert (base, patch) == before
