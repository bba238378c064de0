# Every chart value, set to something other than its default.
image:
  registry: registry.example.com/you
  repository: operator
  tag: custom
  digest: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
  pullPolicy: Always
engineImage: {cpu: engine:cpu, cuda: engine:cuda}
imagePullSecrets: [{name: pull}]
watchNamespaces: [models]
userRoles: false
crds: {enabled: false, keep: false}
replicas: 3
resources: {limits: {memory: 1Gi}}
podAnnotations: {team: search}
priorityClassName: high
nodeSelector: {pool: system}
tolerations: [{key: system, operator: Exists}]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: Exists}]}]
networkPolicy:
  enabled: true
  from:
    - ipBlock: {cidr: 10.0.0.0/28}
    - {namespaceSelector: {matchLabels: {team: web}}, podSelector: {matchLabels: {app: proxy}}}
podMonitor: {enabled: true, interval: 30s, labels: {release: prometheus}}
prometheusRule: {enabled: true, labels: {release: prometheus}, runbookUrl: https://example.com/runbook}
grafanaDashboard: {enabled: true, labels: {dashboards: shared}}
global: {}
