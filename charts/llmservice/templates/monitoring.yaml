{{- $labels := merge (dict) (.Values.monitoring.labels | default dict) (include "llmservice.labels" . | fromYaml) }}
{{- $secretName := print .Release.Name "-metrics" }}
{{- with include "llmservice.metricsToken" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secretName }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson $labels }}
data:
  token: {{ b64enc . | quote }}
{{- end }}
{{- if .Values.monitoring.podMonitor }}
{{- $authorization := dict "credentials" (dict "name" $secretName "key" "token") }}
{{- $watched := ternary (dict "any" true) (dict "matchNames" .Values.namespaces) (empty .Values.namespaces) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "llmservice.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      {{- include "llmservice.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: health
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-models
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {{ toJson $watched }}
  selector:
    matchLabels:
      app.kubernetes.io/component: model
    matchExpressions:
      - {key: llmservice.dev/service, operator: Exists}
      # Only the first rank of a multi-node group has metrics.
      - {key: apps.kubernetes.io/pod-index, operator: In, values: ["0"]}
  podMetricsEndpoints:
    - port: http
      # The same labels that identify a service in the operator's metrics.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_llmservice_dev_service], targetLabel: service}
        - {action: replace, sourceLabels: [__meta_kubernetes_namespace], targetLabel: service_namespace}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-routers
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {{ toJson $watched }}
  selector:
    matchLabels:
      app.kubernetes.io/component: router
    matchExpressions:
      - {key: llmservice.dev/service, operator: Exists}
  podMetricsEndpoints:
    - port: http
      # A router's /metrics also includes a model pod's metrics.
      path: /metrics/router
      authorization: {{ toJson $authorization }}
      # A router's series already have the service label.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_namespace], targetLabel: service_namespace}
{{- if (.Values.gateway).enabled }}
{{- $gateway := set (pick . "Release") "component" "gateway" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "llmservice.name" $gateway }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      {{- include "llmservice.selector" $gateway | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      authorization: {{ toJson $authorization }}
{{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (dict) $labels (dict "grafana_dashboard" "1") | toJson }}
data:
  llmservice.json: {{ .Files.Get "files/dashboard.yaml" | fromYaml | toJson | quote }}
{{- end }}
