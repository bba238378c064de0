"""The tenants file, and the keys that come from it."""

import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pd_engine.api.http import keys, limits
from pd_engine.api.http.keys import Keys
from pd_engine.api.http.tenants_file import TenantsError, parse, read
from pd_engine.protocol.errors import FatalError
from pd_engine.protocol.tenant import ANYONE, Tenant
from tests.support.fleet_waiting import until
from tests.support.scripted_api import ScriptedApi

KEY = "sk-hush"
GOOD = f"""\
# The teams.
- {{name: search, key: "{KEY}", weight: 3, priority: -1, maxConcurrentRequests: ~}}
- name: batch
  key: [0123, no]
  priority: 10
  maxConcurrentRequests: 2
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_tenants_are_read_and_a_key_that_looks_like_a_number_stays_text(encoding, newline):
    batch = Tenant("batch", 1, 10, 2)
    expected = {KEY: Tenant("search", 3, -1), "0123": batch, "no": batch}
    assert parse(GOOD.replace("\n", newline).encode(encoding)) == expected


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("", "it is empty"),
        ("tenants: [{name: a, key: KEY}]", "line 1: it should be a list"),
        ("- KEY", "line 1: an entry should look like"),
        ('- {name: a, key: "KEY}\n- {name: b}', "line 1, column 18 to line 2"),
        ("- {name: a, key: *KEY}", "line 1, column 18: this is not one valid YAML"),
        ("- name: a\n  key: !KEY", "key is required; put quotes"),
        ("- name: a\n  key: !KEY rest", "line 2: key should be text"),
        ("- {name: a, key:KEY}", "the field at column 13 is not one of name, key"),
        ("- {name: a, key: KEY, [KEY]: 1}", "is not one of name, key"),
        ("- name: a\n  key: KEY\n  name: b", "line 3: name is given twice"),
        ("- name: a\n  key: KEY\n    weight 3", "line 2: key should have no spaces"),
        ("- {name: a, key: KEY}\n- {name: b, key: KEY}", "line 2: line 1 already has this key"),
        ("- {name: KEY, key: a}\n- {name: KEY, key: b}", "line 2: line 1 already has this name"),
        ('- {name: a, key: ""}', "key should be text of 1 to"),
        ("- {name: a, key: []}", "a list of 1 to"),
        ("- {name: a, key: k, weight: KEY}", "weight should be a number from 0.001"),
        ("- {name: a, key: KEY, weight: 0}", "weight should be a number"),
        ("- {name: a, key: KEY, weight: nan}", "weight should be a number"),
        ("- {name: a, key: KEY, priority: 1.5}", "priority should be a whole number"),
        ("- {name: a, key: KEY, maxConcurrentRequests: -1}", "maxConcurrentRequests should be"),
        ("- {name: a, key: KEY\0}", "a character that YAML forbids"),
        ('- {name: a, key: "KEY\\UFFFFFFFF"}', "a character that YAML forbids"),
        pytest.param("- " * 2000 + "KEY", "nested too deeply", id="deep"),
        pytest.param("- a\n" * (limits.TENANTS + 1), "more than 1000 tenants", id="many"),
    ],
)
def test_a_fault_is_named_without_any_text_of_the_file(text, fault):
    with pytest.raises(TenantsError, match=fault) as caught:
        parse(text.replace("KEY", KEY).encode())
    assert "hush" not in str(caught.value)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.integers(0, len(GOOD)), st.integers(0, 6), st.text("-:,{}[]\"'&*!|>%@#?\\\n\t é", max_size=4)
)
def test_no_slip_of_the_hand_crashes_the_reader_or_shows_a_key(at, removed, inserted):
    try:
        names = [
            tenant.name
            for tenant in parse((GOOD[:at] + inserted + GOOD[at + removed :]).encode()).values()
        ]
    except TenantsError as error:
        names = [str(error)]
    assert not any("hush" in name for name in names)


def test_a_file_that_is_too_large_or_missing_stops_a_new_coordinator(tmp_path):
    path = tmp_path / "tenants.yaml"
    with pytest.raises(FatalError, match=r"InvalidSettings.*No such file"):
        Keys("", str(path), print)
    path.write_text("#" * (limits.TENANTS_FILE_BYTES + 1))
    with pytest.raises(TenantsError, match="larger than"):
        read(str(path))


def test_keys_follow_the_file_and_a_broken_one_keeps_the_last_good(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(keys, "POLL_SECONDS", 0.01)
    caplog.set_level(logging.DEBUG, "pd_engine")
    path = tmp_path / "tenants.yaml"
    path.write_text(GOOD)
    with ScriptedApi(tenants_file=str(path), api_key="single") as api:
        coordinator = api.coordinator
        coordinator.says("")

        def caller(headers, **body):
            reply = api.client.post("/v1/completions", json={"prompt": "a"} | body, headers=headers)
            if reply.status_code == 401:
                return None
            who = coordinator.requests[-1].caller
            return who.tenant.name, who.priority

        assert caller({}) is caller({"x-api-key": "wrong"}) is caller({"x-api-key": ""}) is None
        assert caller({"authorization": f"Bearer {KEY}"}) == ("search", -1)
        assert caller({"x-api-key": KEY, "authorization": "Bearer none"}, priority=4)[1] == 4
        assert caller({"x-api-key": "0123"}, priority=0) == ("batch", 10)
        assert caller({"x-api-key": "single"}, priority=-9) == ("default", 0)

        path.write_text(f'- {{name: search, key: "{KEY}-2}}')
        until(lambda: "line 1" in (coordinator.tenants_problem or ""))
        path.unlink()
        until(lambda: "No such file" in coordinator.tenants_problem)
        assert caller({"x-api-key": KEY}) == ("search", -1)

        path.write_text(f"- {{name: search, key: {KEY}-2}}")
        until(lambda: coordinator.tenants_problem is None)
        assert coordinator.tenants == {"search", "default"}
        assert caller({"x-api-key": KEY}) is None
        assert caller({"x-api-key": f"{KEY}-2"}) == ("search", 0)
    assert "is broken: line 1" in caplog.text
    assert "hush" not in caplog.text


def test_no_cache_salt_reaches_another_tenants_prefixes():
    tenants, salts = [Tenant(name) for name in ("a", "a:", "default")], ["", ":", "1:a:", "a:"]
    assert len({tenant.salt(salt) for tenant in tenants for salt in salts}) == 12
    assert ANYONE.salt("mine") == "mine"
