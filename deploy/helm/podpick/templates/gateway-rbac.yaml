{{- /* The controller may change the EnvoyFilters of this release, and no others. It cannot create or delete any. */}}
{{- range include "podpick.gateways" . | fromJsonArray }}
{{- $metadata := dict "name" (printf "%s-%s-%s" $.Release.Namespace $.Release.Name (base .)) "namespace" (dir .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ toJson $metadata }}
rules:
{{- if has . (include "podpick.keptGateways" $ | fromJsonArray) }}
- apiGroups: [networking.istio.io]
  resources: [envoyfilters]
  resourceNames: [{{ printf "podpick-%s" (base .) | quote }}]
  verbs: [get, list, watch, patch]
{{- end }}
- {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $metadata.name }}}
subjects: [{kind: ServiceAccount, name: {{ quote $.Release.Name }}, namespace: {{ quote $.Release.Namespace }}}]
{{- end }}
