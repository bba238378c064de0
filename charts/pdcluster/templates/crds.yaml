{{- /* The CRDs are templates, because Helm never upgrades those in a chart's crds/ folder. */}}
{{- if .Values.crds.enabled }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- if not (include "pdcluster.otherOwner" (list $ $crd.metadata.name)) }}
{{- if $.Values.crds.keep }}
{{- $_ := merge $crd.metadata (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
{{- end }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
{{- end }}
