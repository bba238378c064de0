"""The choices of a request on fleets that mix this release's processes with those of 0.1.0."""

import subprocess
from pathlib import Path

import pytest

from tests.support.choices import choices_of, work_of
from tests.support.fleet import Fleet, running_fleet
from tests.support.reference import random_prompt

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

FIRST_RELEASE = "1c13c14"
PROMPT = random_prompt(1000)
ASKED = {"n": 16, "temperature": 1, "seed": 5}


@pytest.fixture(scope="module")
def old_sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first-release")
    command = ["git", "archive", FIRST_RELEASE, "engine"]
    archive = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, check=True
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return str(folder / "engine")


def ask(old_sources, old, caching):
    class Mixed(Fleet):
        def _start(self, program, name, settings):
            usual = self._environment
            if name.removesuffix("-0") in old:
                self._environment = usual | {"PYTHONPATH": old_sources}
            process = super()._start(program, name, settings)
            self._environment = usual
            return process

    with running_fleet(kind=Mixed, prefix_caching=caching, transport="Tcp") as fleet:
        choices, computed, handoffs = work_of(fleet, lambda: choices_of(fleet, PROMPT, 8, **ASKED))
        assert "ignoring a message" not in fleet.logs()
    return [choice["token_ids"] for choice in choices], computed, handoffs


@pytest.fixture(scope="module")
def separately(old_sources):
    """The first release computes and hands over each choice as a request of its own."""
    tokens, computed, handoffs = ask(old_sources, {"coordinator", "prefill", "decode"}, False)
    assert (computed, handoffs) == (16 * len(PROMPT), 16)
    return tokens


@pytest.mark.parametrize(
    ("old", "caching", "handoffs"),
    [
        ((), False, 1),
        (("prefill",), False, 1),
        (("prefill", "decode"), True, 1),
        (("prefill", "decode"), False, 16),
        (("coordinator",), False, 16),
    ],
)
def test_any_mix_gives_the_first_releases_tokens(old_sources, separately, old, caching, handoffs):
    tokens, computed, counted = ask(old_sources, old, caching)
    assert (tokens, counted) == (separately, handoffs)
    assert computed // len(PROMPT) == handoffs
