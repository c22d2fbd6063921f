{{/* The operator's RBAC rules in each watched namespace. */}}
{{- define "llmservice.namespacedRules" -}}
- apiGroups: [llmservice.dev]
  resources: [llmservices, llmpools]
  verbs: [get, list, watch]
- apiGroups: [llmservice.dev]
  resources: [llmservices/status, llmpools/status]
  verbs: [patch]
# A service's children. Server-side apply is a patch, and also a create when the object is new.
- apiGroups: [""]
  resources: [services, serviceaccounts, persistentvolumeclaims, configmaps]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [apps]
  resources: [deployments, statefulsets, controllerrevisions]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [ingresses, networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [gateway.networking.k8s.io]
  resources: [httproutes]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [get, list, watch, create, patch, delete]
# Only to grant it to routers. With neither escalate nor bind, it can grant no more than it holds.
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
# Also only to grant it: each service's routers create and write its LLMUsage.
- apiGroups: [llmservice.dev]
  resources: [llmusages]
  verbs: [get, create, patch]
# A multi-node group is restarted by deleting its pods. A patch annotates the router token, or the
# list of adapters.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, patch, delete]
- apiGroups: [""]
  resources: [events]
  verbs: [list, create]
{{- end }}

{{- define "llmservice.clusterRules" -}}
- apiGroups: [""]
  resources: [persistentvolumes]
  verbs: [get, list, watch, create, patch, delete]
# To diagnose unschedulable GPU pods, and to find serverless nodes.
- apiGroups: [""]
  resources: [nodes]
  verbs: [list]
# For the Pod Security level, and the UID in the node cache's path.
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
- apiGroups: [storage.k8s.io]
  resources: [csidrivers]
  resourceNames: [com.tencent.cloud.csi.cfs]
  verbs: [get]
{{- end }}

{{- define "llmservice.leaseRules" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "llmservice.name" . }}]
  verbs: [get, update]
{{- end }}

{{/* To discover shared Services. RBAC rules cannot be restricted by label. */}}
{{- define "llmservice.gatewayRules" -}}
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch]
{{- end }}

{{/* To find the gateway's other pods, which share its limits. */}}
{{- define "llmservice.peerRules" -}}
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
{{- end }}

{{- define "llmservice.serviceAccount" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "llmservice.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{/* A role and its binding. Takes root, name, rules and, unless it is cluster-scoped, namespace. */}}
{{- define "llmservice.roleAndBinding" }}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- $labels := include "llmservice.labels" .root | fromYaml }}
{{- $metadata := merge (pick . "name" "namespace") (dict "labels" $labels) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "llmservice.name" .root }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}

{{- $name := include "llmservice.name" . }}
{{- $rules := include "llmservice.namespacedRules" . }}
{{- include "llmservice.serviceAccount" . }}
{{- $lease := include "llmservice.leaseRules" . }}
{{- include "llmservice.roleAndBinding" (dict "root" . "name" (print $name "-lease") "namespace" .Release.Namespace "rules" $lease) }}
{{- range .Values.namespaces }}
{{- include "llmservice.roleAndBinding" (dict "root" $ "name" $name "namespace" . "rules" $rules) }}
{{- else }}
{{- $allRules := print $rules "\n" (include "llmservice.clusterRules" .) }}
{{- include "llmservice.roleAndBinding" (dict "root" . "name" $name "rules" $allRules) }}
{{- end }}

{{- if (.Values.gateway).enabled }}
{{- $gateway := set (pick . "Release" "Chart") "component" "gateway" }}
{{- $roleArguments := dict "root" $gateway "name" (include "llmservice.name" $gateway) "rules" (include "llmservice.gatewayRules" .) }}
{{- include "llmservice.serviceAccount" $gateway }}
{{- if .Values.gateway.limits }}
{{- $peerRules := include "llmservice.peerRules" . }}
{{- include "llmservice.roleAndBinding" (dict "root" $gateway "name" (print $roleArguments.name "-peers") "namespace" .Release.Namespace "rules" $peerRules) }}
{{- end }}
{{- range .Values.namespaces }}
{{- include "llmservice.roleAndBinding" (set $roleArguments "namespace" .) }}
{{- else }}
{{- include "llmservice.roleAndBinding" $roleArguments }}
{{- end }}
{{- end }}
