{{- /* Helm never upgrades what is in a chart's crds/ directory, so the CRDs are a template. */ -}}
{{- if .Values.crd.install }}
{{ .Files.Get "files/crd.yaml" }}
---
{{ .Files.Get "files/pool-crd.yaml" }}
---
{{ .Files.Get "files/usage-crd.yaml" }}
{{- end }}
