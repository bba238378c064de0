{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "pdcluster.fullname" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (dict) .Values.podMonitor.labels (include "pdcluster.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "pdcluster.selectorLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: dashboard
      interval: {{ .Values.podMonitor.interval }}
      # The operator's `namespace` label is that of the PDCluster it reports on.
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: job, replacement: pdcluster-operator}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "pdcluster.fullname" . }}-coordinators
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (dict) .Values.podMonitor.labels (include "pdcluster.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  namespaceSelector:
    {{- with .Values.watchNamespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels:
      pdcluster.dev/role: coordinator
  podMetricsEndpoints:
    - port: admin
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: pdcluster-coordinator}
{{- end }}
