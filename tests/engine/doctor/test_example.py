"""The pod in the examples is one that Kubernetes takes, with arguments that the doctor takes."""

from pathlib import Path

import yaml
from kubernetes import client

from pd_engine.main import parser

POD = Path(__file__).parents[3] / "examples/doctor/pod.yaml"


def test_the_pod_has_only_fields_that_kubernetes_knows_and_runs_the_doctor_on_a_gpu():
    manifest = yaml.safe_load(POD.read_text())

    pod = client.V1Pod.from_dict(manifest)

    assert client.ApiClient().sanitize_for_serialization(pod) == manifest
    arguments = parser().parse_args(pod.spec.containers[0].args)
    assert (arguments.program, arguments.device) == ("doctor", "cuda")
