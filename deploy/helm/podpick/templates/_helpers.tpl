{{- define "podpick.selector" -}}
{app.kubernetes.io/name: podpick, app.kubernetes.io/instance: {{ .Release.Name | quote }}}
{{- end }}

{{- define "podpick.metadata" -}}
{name: {{ .Release.Name | quote }}, namespace: {{ .Release.Namespace | quote }}, labels: {{ include "podpick.selector" . }}}
{{- end }}

{{- define "podpick.gatewayNamespaces" -}}
{{- $filter := ternary (list .Values.envoyFilter.namespace) list .Values.envoyFilter.enabled }}
{{- concat .Values.gatewayNamespaces $filter | uniq | toJson }}
{{- end }}
