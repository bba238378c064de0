# The operator's image.
image:
  # The registry of the operator's repository and of the default engine images.
  registry: ""
  repository: pdcluster-operator
  # If this is empty, the chart's appVersion is used.
  tag: ""
  # If this is set, it is used instead of the tag.
  digest: ""
  pullPolicy: IfNotPresent

# The images of PDClusters that set no spec.image. Each keeps the image that it was created with.
# If these are empty, they are REGISTRY/pdcluster-engine:APPVERSION-cpu and -cuda.
engineImage:
  cpu: ""
  cuda: ""

# The pull secrets of the operator's pods, as [{name: ...}]. Each PDCluster names its own.
imagePullSecrets: []

# The namespaces to serve, each of which gets a Role. If the list is empty, the operator serves all
# namespaces through a ClusterRole.
watchNamespaces: []

# Whether to add ClusterRoles that let a namespace's admin, edit and view roles use PDClusters. If
# this is null, they are added unless watchNamespaces is set.
userRoles: null

crds:
  # Install the CRDs, and upgrade them with the chart.
  enabled: true
  # Keep the CRDs when the chart is uninstalled, because deleting them deletes every PDCluster.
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

# podMonitor and prometheusRule need the Prometheus Operator's CRDs.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
  runbookUrl: docs/runbook.md

# Creates a ConfigMap with the dashboard, for Grafana's sidecar to load.
grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
