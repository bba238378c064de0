"""A stand-in for the next release: today's chart and operator, with one more field and other pods.

The changed modules are mounted over the image's, so no second image has to be built.
"""

import json
import os
import shutil
import subprocess
import sys

from e2e.support.cluster import CHART, CHECKOUT, SYSTEM, run
from e2e.support.fleet import name_of

_EDITS = {
    "api/spec.py": (
        "class Pool(Section):\n",
        'class Pool(Section):\n    future_field: int = 7\n    """From the next release."""\n',
    ),
    "kube/build/pod.py": ('{"HOME": "/tmp",', '{"NEXT_RELEASE": "yes", "HOME": "/tmp",'),
}
_PRINT_CRD = "import json, pd_operator.api.crd as crd; print(json.dumps(crd.pdcluster_crd()))"
_PRINT_HOME = "import pd_operator; print(pd_operator.__path__[0])"


def _edit(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1, f"{path.name} no longer has exactly one {old!r}"
    path.write_text(text.replace(old, new))


def next_release(cluster, folder):
    """Returns the chart's path."""
    source = shutil.copytree(CHECKOUT / "operator/pd_operator", folder / "pd_operator")
    chart = shutil.copytree(CHART, folder / "chart")
    for module, (old, new) in _EDITS.items():
        _edit(source / module, old, new)
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    crd = subprocess.check_output([sys.executable, "-c", _PRINT_CRD], env=environment, text=True)
    (chart / "files/crds/pdclusters.yaml").write_text(crd)

    operator = name_of(cluster.active_operator())
    home = run("kubectl", "exec", "-n", SYSTEM, operator, "--", "python", "-c", _PRINT_HOME).stdout
    keys = {module: module.replace("/", ".") for module in _EDITS}
    (chart / "next").mkdir()
    for module, key in keys.items():
        shutil.copy(source / module, chart / "next" / key)
    (chart / "templates/next.yaml").write_text(
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: next}\n"
        'data: {{ (.Files.Glob "next/*").AsConfig | nindent 2 }}\n'
    )
    mounts = [
        {"name": "next", "subPath": key, "mountPath": f"{home.strip()}/{module}"}
        for module, key in keys.items()
    ]
    _edit(
        chart / "templates/operator.yaml",
        "      containers:\n        - name: operator\n",
        "      volumes: [{name: next, configMap: {name: next}}]\n"
        f"      containers:\n        - name: operator\n          volumeMounts: {json.dumps(mounts)}\n",
    )
    return chart
