{{- $name := include "pdcluster.fullname" . }}
{{- $engine := printf "%spdcluster-engine:%s" (include "pdcluster.registry" .) .Chart.AppVersion }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "pdcluster.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "pdcluster.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pdcluster.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      {{- with pick .Values "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- range $field, $value := . }}
      {{- with $value }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "pdcluster.selectorLabels" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "pdcluster.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - --host= # every address, of IPv4 and IPv6
            - --lease={{ .Release.Namespace }}/{{ $name }}
            - --cpu-image={{ .Values.engineImage.cpu | default (printf "%s-cpu" $engine) }}
            - --cuda-image={{ .Values.engineImage.cuda | default (printf "%s-cuda" $engine) }}
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
          ports:
            - {name: dashboard, containerPort: 8002}
          startupProbe:
            httpGet: {path: /healthz, port: dashboard}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: dashboard}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "pdcluster.labels" . | nindent 4 }}
spec:
  selector: {{- include "pdcluster.selectorLabels" . | nindent 4 }}
  # Each replica keeps its own charts, so a browser should stay with one.
  sessionAffinity: ClientIP
  ports:
    - {name: dashboard, port: 8002, targetPort: dashboard}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "pdcluster.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "pdcluster.selectorLabels" . | nindent 6 }}
{{- end }}
