{{- if .Values.grafanaDashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "pdcluster.fullname" . }}-grafana-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (dict) .Values.grafanaDashboard.labels (include "pdcluster.labels" . | fromYaml) | toYaml | nindent 4 }}
data:
  pdcluster.json: |
    {{- .Files.Get "files/grafana-dashboard.json" | nindent 4 }}
{{- end }}
