{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "pdcluster.fullname" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "pdcluster.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "pdcluster.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: 8002}
      from:
        - namespaceSelector:
            matchLabels: {pdcluster.dev/admin-access: "true"}
        {{- with .Values.networkPolicy.from }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
