{{- $values := include "llmservice.gatewayValues" . | fromYaml }}
{{- if $values.enabled }}
{{- $gateway := set (pick . "Release" "Chart") "component" "gateway" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "llmservice.metadata" $gateway | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
  {{- with $values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $values.service.type }}
  selector:
    {{- include "llmservice.selector" $gateway | nindent 4 }}
  {{- if gt (int $values.replicas) 1 }}
  # A vote must reach the pod that created its comparison.
  sessionAffinity: ClientIP
  {{- end }}
  ports:
    # The public port has no /metrics, which names every tenant's models.
    - {name: http, port: 8501, targetPort: public}
{{- $ingress := $values.ingress }}
{{- if $ingress.host }}
{{- $annotations := dict }}
{{- range $name, $value := dict "buffering" "off" "request-buffering" "off" "read-timeout" "3600" "send-timeout" "3600" "body-size" "0" }}
{{- $_ := set $annotations (print "nginx.ingress.kubernetes.io/proxy-" $name) $value }}
{{- end }}
{{- if gt (int $values.replicas) 1 }}
{{- /* ingress-nginx selects endpoints itself, bypassing the Service's sessionAffinity. */}}
{{- $_ := set $annotations "nginx.ingress.kubernetes.io/affinity" "cookie" }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "llmservice.metadata" $gateway | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ mergeOverwrite $annotations ($ingress.annotations | default dict) | toJson }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecretName }}
  tls:
    - hosts: [{{ quote $ingress.host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "llmservice.name" $gateway }}
                port: {number: 8501}
{{- end }}
{{- end }}
