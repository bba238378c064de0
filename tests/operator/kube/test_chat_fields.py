"""The chat template and the two formats, from the spec to the coordinator's settings."""

import pytest

from pd_engine.main import parser
from pd_engine.settings import CoordinatorSettings, from_environment
from pd_operator.api.manifest import ManifestError, parse_spec
from pd_operator.api.spec import MAX_TEMPLATE_CHARACTERS
from pd_operator.api.status import PDClusterStatus
from pd_operator.kube.build.coordinator import coordinator_deployment, coordinator_revision
from pd_operator.kube.build.owner import Owner
from pd_operator.plan.blueprint import Blueprint
from pd_operator.plan.environment import coordinator_environment

FIELDS = {"chatTemplate": "{{ messages }}\n", "toolFormat": "Glm", "reasoningFormat": "None"}


def spec_of(**model):
    return parse_spec({"model": {"name": "org/model", **model}})


def test_they_reach_the_coordinator():
    settings = from_environment(
        CoordinatorSettings, coordinator_environment("a", spec_of(**FIELDS))
    )
    given = [settings.chat_template, settings.tool_format, settings.reasoning_format]
    assert given == list(FIELDS.values())


def test_each_replaces_the_coordinators_and_no_worker():
    specs = [spec_of(), *(spec_of(**{name: value}) for name, value in FIELDS.items())]
    assert len({coordinator_revision(spec, "key") for spec in specs}) == len(specs)
    assert len({Blueprint.of(spec, "decode", PDClusterStatus()).dumps() for spec in specs}) == 1


def test_only_an_engine_that_would_answer_wrongly_without_a_field_is_stopped():
    def flags(**model):
        built = coordinator_deployment(Owner("team", "a", "1"), spec_of(**model), "engine", "key")
        return built["spec"]["template"]["spec"]["containers"][0].get("args", [])

    assert flags(**FIELDS) == ["--needs-model.chatTemplate", "--needs-model.toolFormat"]
    assert parser().parse_args(["coordinator", *flags(**FIELDS)]).program == "coordinator"
    assert flags(reasoningFormat="None") == []


@pytest.mark.parametrize("template", ["", "a\0", "a" * (MAX_TEMPLATE_CHARACTERS + 1)], ids=len)
def test_a_template_that_no_environment_could_hold_is_refused(template):
    with pytest.raises(ManifestError, match="chatTemplate"):
        spec_of(chatTemplate=template)
