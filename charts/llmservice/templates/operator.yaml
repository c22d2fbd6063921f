apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "llmservice.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
data:
  config.yaml: |
    {{- include "llmservice.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "llmservice.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels:
      {{- include "llmservice.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "llmservice.selector" . | nindent 8 }}
      annotations:
        llmservice.dev/config: {{ include "llmservice.config" . | sha256sum | quote }}
    spec:
      {{- include "llmservice.commonPodSpec" (list . .Values.operator) | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          {{- include "llmservice.commonContainerSpec" (dict "root" . "port" "health" "live" "/healthz" "ready" "/readyz") | nindent 10 }}
          args:
            - --config=/etc/llmservice/config.yaml
            - --health-port=8080
            - --lease={{ .Release.Namespace }}/{{ include "llmservice.name" . }}
          ports:
            - {name: health, containerPort: 8080}
          resources: {{ toJson .Values.operator.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/llmservice, readOnly: true}
      volumes:
        - name: config
          configMap:
            name: {{ include "llmservice.name" . }}
