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

{{/* Where the gateways and the pickers run, as a JSON list. */}}
{{- define "podpick.gatewayNamespaces" -}}
{{- $namespaces := .Values.gatewayNamespaces | default list }}
{{- range concat (include "podpick.gateways" . | fromJsonArray) ((.Values.picker).services | default list) }}
{{- $namespaces = append $namespaces (dir .) }}
{{- end }}
{{- if not $namespaces }}
{{- fail "no gateway could reach the controller. Set gatewayNamespaces, envoyFilter.gateways or picker.services" }}
{{- end }}
{{- $namespaces | uniq | toJson }}
{{- end }}

{{- define "podpick.secretName" -}}
{{ .Values.auth.existingSecret | default (printf "%s-token" .Release.Name) }}
{{- end }}

{{/* What the specs of all our pods share. */}}
{{- define "podpick.placement" -}}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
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
{{- if regexMatch "^[^@]*:[^@]*$" (base .Values.image.repository) }}
{{- fail "image.repository has a tag. Put that in image.tag" }}
{{- end -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}
