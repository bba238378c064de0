{{- define "pdcluster.fullname" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- printf "%s-operator" ($name | trunc 54 | trimSuffix "-") -}}
{{- end -}}

{{- define "pdcluster.selectorLabels" -}}
app.kubernetes.io/name: pdcluster
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end -}}

{{- define "pdcluster.labels" -}}
{{ include "pdcluster.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{- define "pdcluster.registry" -}}
{{- with .Values.image.registry }}{{ trimSuffix "/" . }}/{{ end -}}
{{- end -}}

{{- define "pdcluster.image" -}}
{{- include "pdcluster.registry" . }}{{ .Values.image.repository -}}
{{- if .Values.image.digest }}@{{ .Values.image.digest }}{{ else }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ end -}}
{{- end -}}

{{- /*
The other Helm release that owns the named CRD, if there is one. Helm refuses to install over such
an object, even when that release was uninstalled and only its CRDs were kept.
*/}}
{{- define "pdcluster.otherOwner" -}}
{{- $release := (first .).Release -}}
{{- $live := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" (last .) -}}
{{- $name := dig "metadata" "annotations" "meta.helm.sh/release-name" $release.Name $live -}}
{{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" $release.Namespace $live -}}
{{- if or (ne $name $release.Name) (ne $namespace $release.Namespace) }}{{ $namespace }}/{{ $name }}{{ end -}}
{{- end -}}
