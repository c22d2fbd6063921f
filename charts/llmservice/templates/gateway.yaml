{{- $values := include "llmservice.gatewayValues" . | fromYaml }}
{{- if $values.enabled }}
{{- $gateway := set (pick . "Release" "Chart" "Values") "component" "gateway" }}
{{- $name := include "llmservice.name" $gateway }}
{{- $votes := $values.votes }}

{{- if not (or $values.keysSecret $values.allowAnonymous) }}
{{- $hint := "set gateway.keysSecret, or gateway.allowAnonymous=true" }}
{{- if $values.endpointsSecret }}
{{- fail (print "gateway.endpointsSecret is set without API keys, so any pod in the cluster could use the providers' credentials; " $hint) }}
{{- else if or $values.ingress.host (ne $values.service.type "ClusterIP") }}
{{- fail (print (printf "gateway.ingress.host=%q with gateway.service.type=%s exposes the gateway outside the cluster without API keys; " ($values.ingress.host | default "") $values.service.type) $hint) }}
{{- end }}
{{- end }}
{{- if and $votes.persistent (gt (int $values.replicas) 1) }}
{{- fail (printf "gateway.replicas is %d, but the persistent votes database confines the pods to one node; set gateway.replicas=1, or gateway.votes.persistent=false" (int $values.replicas)) }}
{{- end }}

{{- $args := list "--host=::" "--public-port=8502" "--drain-delay=5" "--shared" "--votes-file=/data/votes/votes.sqlite" }}
{{- range .Values.namespaces }}
{{- $args = append $args (print "--namespace=" .) }}
{{- end }}
{{- range $alias, $model := $values.aliases }}
{{- $args = append $args (print "--alias=" $alias "=" $model) }}
{{- end }}
{{- range $limit, $amount := omit ($values.limits | default dict) "keys" }}
{{- $args = append $args (print "--" (kebabcase $limit) "=" (int64 $amount)) }}
{{- end }}
{{- range $key := ($values.limits).keys }}
{{- $pairs := list }}
{{- range $limit, $amount := omit $key "name" }}
{{- $pairs = append $pairs (print $limit "=" (int64 $amount)) }}
{{- end }}
{{- $args = append $args (print "--key-limits=" $key.name ":" (join "," $pairs)) }}
{{- end }}
{{- with include "llmservice.metricsToken" . }}
{{- $args = append $args (print "--metrics-token-sha256=" (sha256sum .)) }}
{{- end }}
{{- with $values.moderation.url }}
{{- $args = append $args (print "--moderation-url=" .) }}
{{- end }}
{{- if $values.allowAnonymous }}
{{- $args = append $args "--allow-anonymous" }}
{{- end }}
{{- /* No subPath: such a mount does not receive Secret updates. */}}
{{- $secrets := dict }}
{{- with $values.keysSecret }}
{{- $_ := set $secrets "keys" . }}
{{- $args = append $args "--api-keys-dir=/etc/llmservice/keys" }}
{{- end }}
{{- with $values.endpointsSecret }}
{{- $_ := set $secrets "endpoints" . }}
{{- $args = append $args "--register-api-endpoint-file=/etc/llmservice/endpoints/api_endpoints.json" }}
{{- end }}
{{- $env := $values.env | default list }}
{{- if $values.limits }}
{{- $args = append $args (print "--peers-service=" $name) }}
{{- $podName := dict "fieldRef" (dict "fieldPath" "metadata.name") }}
{{- $env = append $env (dict "name" "POD_NAME" "valueFrom" $podName) }}
{{- end }}
{{- with $values.moderation.keySecret }}
{{- $key := dict "secretKeyRef" (dict "name" . "key" "key") }}
{{- $env = append $env (dict "name" "MODERATION_API_KEY" "valueFrom" $key) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "llmservice.metadata" $gateway | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  replicas: {{ $values.replicas }}
  selector:
    matchLabels:
      {{- include "llmservice.selector" $gateway | nindent 6 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        {{- include "llmservice.selector" $gateway | nindent 8 }}
    spec:
      {{- include "llmservice.commonPodSpec" (list $gateway $values) | nindent 6 }}
      {{- if $votes.persistent }}
      # During an upgrade two pods mount the votes claim, which ReadWriteOnce allows only on one node.
      # A required term would also match a terminating pod, and block its replacement after a node
      # failure, or for five minutes after a drain.
      affinity:
        podAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "llmservice.selector" $gateway | nindent 20 }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add 5 $values.drainSeconds }}
      securityContext:
        runAsNonRoot: true
        # A new volume is owned by root.
        fsGroup: 2000
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: gateway
          {{- include "llmservice.commonContainerSpec" (dict "root" . "port" "http" "live" "/health" "ready" "/ready") | nindent 10 }}
          command: [llmservice, gateway]
          args:
            {{- range $args }}
            - {{ replace "$" "$$" . | toJson }}
            {{- end }}
          {{- with $env }}
          env: {{ toJson . }}
          {{- end }}
          {{- with $values.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8501}
            - {name: public, containerPort: 8502}
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: votes, mountPath: /data/votes}
            {{- range $volume, $secret := $secrets }}
            - {name: {{ $volume }}, mountPath: /etc/llmservice/{{ $volume }}, readOnly: true}
            {{- end }}
      volumes:
        - name: votes
          {{- if $votes.persistent }}
          persistentVolumeClaim:
            claimName: {{ $votes.existingClaim | default (print $name "-votes") | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- range $volume, $secret := $secrets }}
        - name: {{ $volume }}
          secret:
            secretName: {{ quote $secret }}
        {{- end }}
{{- if and $votes.persistent (not $votes.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-votes
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "llmservice.labels" $gateway | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $votes.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote $votes.size }}
{{- end }}
{{- end }}
