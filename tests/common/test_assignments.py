import pytest

from pd_admin.assignments import Assignment, SignedAssignments

MOVE = Assignment(incarnation="9f2c41d7", number=1, role="prefill", revision="abc123")


def test_a_signature_holds_only_for_its_secret():
    sent = SignedAssignments.of([MOVE], "secret").to_json()
    assert SignedAssignments.model_validate(sent).is_signed_with("secret")
    assert not SignedAssignments.model_validate(sent).is_signed_with("another")
    assert not SignedAssignments.of([MOVE], "").is_signed_with("")


@pytest.mark.parametrize(
    "change", [{"incarnation": "other"}, {"number": 2}, {"role": "decode"}, {"revision": ""}]
)
def test_a_signature_covers_every_field(change):
    signed = SignedAssignments.of([MOVE], "secret")
    changed = signed.model_copy(update={"assignments": [MOVE.model_copy(update=change)]})
    assert not changed.is_signed_with("secret")
