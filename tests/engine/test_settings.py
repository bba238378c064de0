import pytest

from pd_engine.protocol.errors import FatalError
from pd_engine.settings import CoordinatorSettings, from_environment


def test_variables_are_typed_and_unknown_ones_are_ignored():
    given = {
        "PDCLUSTER_PEER_SECONDS": "0.5",
        "PDCLUSTER_PORT": "",
        "PDCLUSTER_FROM_THE_FUTURE": "1",
    }
    assert from_environment(CoordinatorSettings, given) == CoordinatorSettings(peer_seconds=0.5)


def test_a_bad_value_names_its_field():
    with pytest.raises(FatalError, match=r"InvalidSettings.*max_retries"):
        from_environment(CoordinatorSettings, {"PDCLUSTER_MAX_RETRIES": "many"})


def test_secrets_stay_out_of_tracebacks_and_logs():
    assert "hush" not in repr(CoordinatorSettings(secret="hush", api_key="hush"))
