{{- define "podpick.selector" -}}
{app.kubernetes.io/name: podpick, app.kubernetes.io/instance: {{ .Release.Name | quote }}}
{{- end }}

{{- define "podpick.metadata" -}}
{name: {{ .Release.Name | quote }}, namespace: {{ .Release.Namespace | quote }}, labels: {{ include "podpick.selector" . }}}
{{- end }}

{{- define "podpick.host" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{/* The Gateways that get an EnvoyFilter, as a JSON list of NAMESPACE/NAME. */}}
{{- define "podpick.gateways" -}}
{{- $gateways := .Values.envoyFilter.gateways | default list }}
{{- if and .Values.envoyFilter.enabled (not $gateways) }}
{{- $gateways = list (printf "%s/%s" .Values.envoyFilter.namespace .Values.envoyFilter.gateway) }}
{{- end }}
{{- toJson $gateways }}
{{- end }}

{{/* Those of them whose EnvoyFilter the controller writes. A pinned one is Helm's alone. */}}
{{- define "podpick.keptGateways" -}}
{{- ternary "[]" (include "podpick.gateways" .) (not (empty .Values.envoyFilter.sha256)) }}
{{- end }}

{{/* Where the pickers run, as a JSON list. */}}
{{- define "podpick.pickerNamespaces" -}}
{{- $namespaces := list }}
{{- range (.Values.picker).services }}
{{- $namespaces = append $namespaces (dir .) }}
{{- end }}
{{- $namespaces | uniq | toJson }}
{{- end }}

{{/* Where the gateways run that may have all pools, as a JSON list. */}}
{{- define "podpick.gatewayNamespaces" -}}
{{- $namespaces := .Values.gatewayNamespaces | default list }}
{{- range include "podpick.gateways" . | fromJsonArray }}
{{- $namespaces = append $namespaces (dir .) }}
{{- end }}
{{- if not (or $namespaces (.Values.picker).services) }}
{{- if kindIs "slice" .Values.gatewayNamespaces }}
{{- fail "no gateway could reach the controller. Set gatewayNamespaces, envoyFilter.gateways or picker.services" }}
{{- end }}
{{- $namespaces = list "default" }}
{{- end }}
{{- $namespaces | uniq | toJson }}
{{- end }}

{{/* The namespaces that the controller follows, as a JSON list. It is empty for all. */}}
{{- define "podpick.watchedNamespaces" -}}
{{- append (.Values.watchNamespaces | default list) .Values.watchNamespace | compact | uniq | toJson }}
{{- end }}

{{/* Takes a list of namespaces, and gives the NetworkPolicy peer for them. */}}
{{- define "podpick.peer" -}}
{namespaceSelector: {matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}]}}
{{- end }}

{{/* Takes a picker's Service as NAMESPACE/NAME, and gives it as gateways call it. */}}
{{- define "podpick.pickerService" -}}
{{ base . }}.{{ dir . }}:9002
{{- end }}

{{/* What the specs of all our pods share. It takes the values, and the labels that select the pod's replicas. */}}
{{- define "podpick.placement" -}}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- with .Values.affinity }}
affinity: {{ toJson . }}
{{- end }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- $overNodes := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" }}
topologySpreadConstraints:
{{- range .Values.topologySpreadConstraints | default (list $overNodes) }}
- {{ set (deepCopy .) "labelSelector" (.labelSelector | default (dict "matchLabels" $.labels)) | toJson }}
{{- end }}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  {{- if not .Values.platformAssignsUser }}
  runAsUser: 65532
  runAsGroup: 65532
  {{- end }}
{{- end }}

{{/* What all our containers share. */}}
{{- define "podpick.container" -}}
{{- $image := .Values.image.repository }}
{{- if regexMatch "^[^@]*:[^@]*$" (base $image) }}
{{- fail "image.repository has a tag. Put that in image.tag" }}
{{- else if and (contains "@" $image) (or .Values.image.tag .Values.image.digest) }}
{{- fail "image.repository has a digest, so image.tag and image.digest would do nothing. Put that in image.digest" }}
{{- else if not (contains "@" $image) }}
{{- $image = printf "%s:%v" $image (.Values.image.tag | default .Chart.AppVersion) }}
{{- with .Values.image.digest }}
{{- $image = printf "%s@%s" $image . }}
{{- end }}
{{- end -}}
image: {{ quote $image }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}
