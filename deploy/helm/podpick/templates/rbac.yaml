{{- $namespaces := include "podpick.watchedNamespaces" . | fromJsonArray }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespaces) }}
{{- $name := printf "%s-%s-read" .Release.Namespace .Release.Name }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" .Release.Name "namespace" .Release.Namespace) -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{ include "podpick.metadata" . }}
{{- range $namespaces | default (list "") }}
{{- $metadata := ternary (dict "name" $name) (dict "name" $name "namespace" .) (empty .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules:
- {apiGroups: [inference.networking.k8s.io], resources: [inferencepools], verbs: [list, watch]}
- apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
  resources: [inferenceobjectives, inferencemodelrewrites]
  verbs: [list, watch]
- {apiGroups: [""], resources: [pods, services], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
{{- if include "podpick.gateways" $ | fromJsonArray }}
- {apiGroups: [gateway.networking.k8s.io], resources: [httproutes], verbs: [list, watch]}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name | quote }}}
subjects: {{ toJson $subjects }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ include "podpick.metadata" . }}
rules:
# Creating cannot be limited to a name.
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ .Release.Name | quote }}], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{ include "podpick.metadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name | quote }}}
subjects: {{ toJson $subjects }}
