# The operator's image.
image:
  # Goes before the operator's repository, and before the default engine images.
  registry: ""
  repository: pdcluster-operator
  # The chart's appVersion if empty.
  tag: ""
  # Wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent

# What a PDCluster without spec.image runs. Each keeps the image it was created with.
# If empty, REGISTRY/pdcluster-engine:APPVERSION-cpu and -cuda.
engineImage:
  cpu: ""
  cuda: ""

# For the operator's pods, as [{name: ...}]. A PDCluster names its own.
imagePullSecrets: []

# The namespaces to serve, each of which gets a Role. If empty, all, through a ClusterRole.
watchNamespaces: []

crds:
  # Install the CRDs, and upgrade them with the chart.
  enabled: true
  # Leave them on uninstall. Deleting a CRD deletes every PDCluster.
  keep: true

# One replica acts, and the others stand by.
replicas: 2
resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 512Mi}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}

# Closes the operator's port, which shows every fleet and has no login, to all but the namespaces
# labelled pdcluster.dev/admin-access=true. Probes and `kubectl port-forward` go on working.
networkPolicy:
  enabled: false
  # More peers to admit, as in a NetworkPolicy. The API server's proxy needs an ipBlock.
  from: []

# These two need the Prometheus Operator's CRDs.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
  runbookUrl: docs/runbook.md

# A ConfigMap for Grafana's sidecar.
grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
