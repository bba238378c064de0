{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "pdcluster.fullname" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (dict) .Values.prometheusRule.labels (include "pdcluster.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "docs/runbook.md" .Values.prometheusRule.runbookUrl | nindent 2 }}
{{- end }}
