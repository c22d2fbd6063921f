{{/* The next four templates default to the operator; set "component" in the context to override. */}}
{{- define "llmservice.name" -}}
{{ .Release.Name }}-{{ .component | default "operator" }}
{{- end }}

{{- define "llmservice.selector" -}}
app.kubernetes.io/name: llmservice
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: {{ .component | default "operator" }}
{{- end }}

{{- define "llmservice.labels" -}}
{{ include "llmservice.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "llmservice.metadata" -}}
name: {{ include "llmservice.name" . }}
labels:
  {{- include "llmservice.labels" . | nindent 2 }}
{{- end }}

{{/* An image's full reference. Takes (list $ REPOSITORY). */}}
{{- define "llmservice.image" -}}
{{- $root := first . -}}
{{- $registry := required "registry is required: set it to the REGISTRY given to `make images push`" $root.Values.registry -}}
{{ trimSuffix "/" $registry }}/{{ last . }}:{{ $root.Values.tag | default $root.Chart.AppVersion }}
{{- end }}

{{/*
The bearer token that routers and the gateway require for per-key metrics, or nothing. A generated
token is cached in .Values, so that every template gets the same one, and is reused on an upgrade.
*/}}
{{- define "llmservice.metricsToken" -}}
{{- $monitoring := .Values.monitoring -}}
{{- if and $monitoring.podMonitor (not $monitoring.token) -}}
{{- $secret := lookup "v1" "Secret" .Release.Namespace (print .Release.Name "-metrics") -}}
{{- $_ := set $monitoring "token" (dig "data" "token" "" $secret | b64dec | default (randAlphaNum 40)) -}}
{{- end -}}
{{ $monitoring.token | default "" }}
{{- end }}

{{/* The file that llm_operator.config reads. */}}
{{- define "llmservice.config" -}}
{{- $images := dict -}}
{{- range $name, $engine := .Values.images -}}
{{- $gpu := include "llmservice.image" (list $ $engine.gpu) -}}
{{- $cpu := include "llmservice.image" (list $ $engine.cpu) -}}
{{- $_ := set $images $name (dict "gpu" $gpu "cpu" $cpu) -}}
{{- end -}}
{{- $operator := include "llmservice.image" (list . .Values.operator.image) -}}
{{- $config := pick .Values "imagePullSecrets" "namespaces" "gpu" "storage" "router" -}}
{{- with include "llmservice.metricsToken" . -}}
{{- $_ := set $config "metricsTokenSha256" (sha256sum .) -}}
{{- end -}}
{{ merge (dict "operatorImage" $operator "images" $images) $config | toYaml }}
{{- end }}

{{/* Pod spec fields common to the operator and the gateway. Takes (list CONTEXT COMPONENT-VALUES). */}}
{{- define "llmservice.commonPodSpec" -}}
{{- $root := first . -}}
serviceAccountName: {{ include "llmservice.name" $root }}
enableServiceLinks: false
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with (last .).nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with (last .).tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- /* Spreading would cancel the pod affinity of a gateway that has a votes claim. */}}
{{- if not ((last .).votes).persistent }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "llmservice.selector" $root | nindent 8 }}
{{- end }}
{{- end }}

{{/* Container fields common to the operator and the gateway. Takes root, port, and the paths live and ready. */}}
{{- define "llmservice.commonContainerSpec" -}}
image: {{ include "llmservice.image" (list .root .root.Values.operator.image) | quote }}
startupProbe:
  httpGet: {path: {{ .live }}, port: {{ .port }}}
  periodSeconds: 1
  failureThreshold: 120
readinessProbe:
  httpGet: {path: {{ .ready }}, port: {{ .port }}}
  periodSeconds: 2
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: {{ .live }}, port: {{ .port }}}
  timeoutSeconds: 5
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/*
The gateway's values, as YAML. `helm upgrade --reuse-values` hides the defaults of any value that
the earlier release lacked, so those that are not empty are also here.
*/}}
{{- define "llmservice.gatewayValues" -}}
{{- $overrides := deepCopy (.Values.gateway | default dict) -}}
{{- $defaults := dict "replicas" 1 "drainSeconds" 120 "moderation" dict "ingress" dict
  "votes" (dict "persistent" true "size" "1Gi") "service" (dict "type" "ClusterIP") -}}
{{- if not (hasKey $overrides "resources") -}}
{{- $_ := set $overrides "resources"
  (dict "requests" (dict "cpu" "50m" "memory" "128Mi") "limits" (dict "memory" "1Gi")) -}}
{{- end -}}
{{ mergeOverwrite $defaults $overrides | toYaml }}
{{- end }}
