"""The manifest that a local fleet follows. A file that is broken or half saved changes nothing."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pd_operator.api.manifest import Manifest, ManifestError, read_manifests
from pd_operator.api.schema import Section
from pd_operator.api.spec import PDClusterSpec

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Section)

_POLL_SECONDS = 0.4
_POOL_FIELDS = ("workerTopologyKey", "gpuResourceName", "resources", "template")
_KUBERNETES_ONLY = {
    "spec": ("image", "imagePullSecrets", "scheduling"),
    "spec.engine": ("image",),
    "spec.model": ("tokenSecretRef", "cacheClaimName", "volume"),
    "spec.prefill": _POOL_FIELDS,
    "spec.decode": _POOL_FIELDS,
    "spec.coordinator": (
        "replicas",
        "apiKeySecretRef",
        "tenantsSecretRef",
        "tlsSecretRef",
        "resources",
        "template",
    ),
}
_INSTEAD = {
    "spec.engine.image": "a local fleet runs the vllm on PATH",
    "spec.model.tokenSecretRef": "set HF_TOKEN instead",
    "spec.model.cacheClaimName": "downloads go to HF_HOME",
    "spec.model.volume": "model.name is read as a path on this machine",
    "spec.coordinator.replicas": "a local fleet runs one",
    "spec.coordinator.apiKeySecretRef": "set PDCLUSTER_API_KEY instead, or the API needs no key",
    "spec.coordinator.tenantsSecretRef": "set PDCLUSTER_TENANTS_FILE instead",
    "spec.coordinator.tlsSecretRef": "set PDCLUSTER_TLS_CERT_FILE and PDCLUSTER_TLS_KEY_FILE instead",
}


def localize(spec: PDClusterSpec) -> tuple[PDClusterSpec, list[str]]:
    """Removes the fields that apply only on Kubernetes, and returns a note for each that was set."""
    ignored = []

    def strip(section: S, path: str) -> S:
        changes = {}
        for name, field in type(section).model_fields.items():
            value, where = getattr(section, name), f"{path}.{field.alias}"
            if where in _KUBERNETES_ONLY:
                changes[name] = strip(value, where)
            elif field.alias in _KUBERNETES_ONLY[path]:
                changes[name] = field.get_default(call_default_factory=True)
                if value != changes[name] and (where, value) != ("spec.coordinator.replicas", 1):
                    ignored.append(f"{where} ({_INSTEAD[where]})" if where in _INSTEAD else where)
        return section.model_copy(update=changes)

    return strip(spec, "spec"), ignored


class ManifestFile:
    def __init__(self, path: Path) -> None:
        """Reads the file, or raises ManifestError."""
        self._path = path
        self._seen = self._signature()
        manifest = self._read()
        self.name = manifest.name
        self.spec, self._ignored = localize(manifest.spec)
        self.generation = 1
        self.problem: str | None = None
        """What is wrong with the file, while the fleet keeps to what it last said."""
        _warn_of_ignored(self._ignored)

    async def follow(self, changed: Callable[[], None]) -> None:
        """Reloads a changed file once two polls find it the same, so a half-saved one is not read."""
        last = self._seen
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            signature = self._signature()
            if signature == last != self._seen:
                self._seen = signature
                self.reload()
                changed()
            last = signature

    def reload(self) -> None:
        try:
            manifest = self._read()
            if manifest.name != self.name:
                raise ManifestError(f"metadata.name: must stay {self.name} while the fleet runs")
        except ManifestError as error:
            log.warning("%s: %s. The fleet stays as it is", self._path, error)
            self.problem = f"{self._path.name}: {error}"
            return
        self.problem = None
        spec, ignored = localize(manifest.spec)
        _warn_of_ignored([note for note in ignored if note not in self._ignored])
        self._ignored = ignored
        if spec != self.spec:
            self.spec, self.generation = spec, self.generation + 1
            log.info("%s has changed: applying generation %d", self._path, self.generation)

    def _read(self) -> Manifest:
        manifests = read_manifests(self._path)
        if len(manifests) > 1:
            names = ", ".join(manifest.name for manifest in manifests)
            raise ManifestError(f"holds {len(manifests)} PDClusters ({names}), and `up` runs one")
        return manifests[0]

    def _signature(self) -> tuple[int, int, int] | None:
        """Returns None for a missing file, and for a pipe, which can be read only once."""
        try:
            facts = self._path.stat()
        except OSError:
            return None
        return (facts.st_ino, facts.st_size, facts.st_ctime_ns) if self._path.is_file() else None


def _warn_of_ignored(ignored: list[str]) -> None:
    if ignored:
        log.warning("ignoring what only Kubernetes can honour: %s", ", ".join(ignored))
