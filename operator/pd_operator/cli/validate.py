"""`pdcluster validate`: checks a manifest with no cluster, and says what it would run."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pd_operator.cli.errors import exit_with_manifest_errors

if TYPE_CHECKING:
    from pd_operator.api.manifest import Manifest
    from pd_operator.api.spec import PDClusterSpec, Pool


def validate(
    file: Annotated[Path, typer.Argument(help="YAML or JSON; - is standard input.")],
) -> None:
    """Check the PDClusters in a file, as the API server would.

    Exits 0 with a summary of the topology, or 2 with each fault and its field.

    \b
    Examples:
      pdcluster validate examples/smollm.yaml
      kubectl get pdc chat -o yaml | pdcluster validate -
    """
    from pd_operator.api.manifest import ManifestError, parse_manifests, read_manifests
    from pd_operator.api.yaml_reader import MAX_BYTES

    piped = str(file) == "-"
    try:
        if piped:
            manifests = parse_manifests(sys.stdin.buffer.read(MAX_BYTES + 1))
        else:
            manifests = read_manifests(file)
        if faults := list(_template_faults(manifests)):
            raise ManifestError(*faults)
    except ManifestError as error:
        exit_with_manifest_errors("standard input" if piped else str(file), error)
    for manifest in manifests:
        typer.echo(f"PDCluster {manifest.name} is valid\n{_summary(manifest.spec)}")


def _template_faults(manifests: "list[Manifest]") -> Iterator[str]:
    for number, manifest in enumerate(manifests, 1):
        spec, which = manifest.spec, f"PDCluster {number}: " if len(manifests) > 1 else ""
        if spec.prefill.template or spec.decode.template or spec.coordinator.template:
            # The Kubernetes client is slow to import, so only a manifest that needs it waits.
            from pd_operator.kube.build.template_check import template_faults

            yield from (which + fault for fault in template_faults(spec))


def _summary(spec: "PDClusterSpec") -> str:
    revision = f" at {spec.model.revision}" if spec.model.revision else ""
    quantized = f", quantized to {spec.model.quantize}" if spec.model.quantize else ""
    rows = {
        "model": f"{spec.model.name}{revision}, dtype {spec.model.dtype}{quantized}",
        "prefill": _pool(spec.prefill),
        "decode": _pool(spec.decode),
        "coordinators": f"{spec.coordinator.replicas}, disaggregation {spec.routing.disaggregation}",
        "KV": f"blocks of {spec.kv_cache.block_size} tokens, transport {spec.kv_cache.transport}",
    }
    if spec.engine.name != "Native":
        rows["engine"] = " ".join([spec.engine.name, *spec.engine.args])
    if (speculation := spec.speculation.in_effect()).method != "None":
        draft = f" by {speculation.draft_model}" if speculation.draft_model else ""
        most = _count(speculation.max_tokens, "token")
        rows["speculation"] = f"{speculation.method}{draft}, up to {most}"
    return "\n".join(f"  {label:<13} {text}" for label, text in rows.items())


def _pool(pool: "Pool") -> str:
    workers = "1 worker at first" if pool.replicas is None else _count(pool.replicas, "worker")
    shape = f"tensor {pool.tensor_parallel} × pipeline {pool.pipeline_parallel}"
    gpus = _count(pool.ranks_per_pod, "GPU")
    device = f"{gpus} a pod" if pool.kubernetes_device == "Cuda" else f"device {pool.device}"
    pods = _count(pool.pods_per_replica, "pod")
    return f"{workers}; each {_count(pool.ranks, 'rank')} ({shape}) in {pods}, {device}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
