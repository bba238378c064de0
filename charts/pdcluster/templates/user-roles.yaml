{{- /* Kubernetes merges these into its own roles view, edit and admin. */}}
{{- $unset := kindIs "invalid" .Values.userRoles }}
{{- if or .Values.userRoles (and $unset (empty .Values.watchNamespaces)) }}
{{- $name := include "pdcluster.fullname" . }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-view
  labels: {{- include "pdcluster.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [pdcluster.dev]
    resources: [pdclusters, pdclusters/status, pdpools, pdpools/status, pdpools/scale]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-edit
  labels: {{- include "pdcluster.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - {apiGroups: [pdcluster.dev], resources: [pdclusters], verbs: [create, update, patch, delete, deletecollection]}
  - {apiGroups: [pdcluster.dev], resources: [pdpools, pdpools/scale], verbs: [update, patch]}
{{- end }}
