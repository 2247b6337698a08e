{{- if (.Values.prometheusRule).enabled }}
{{- $rules := .Files.Get "files/alerts.yaml" }}
{{- if .Values.serviceMonitor.enabled }}
{{- /* Each metric is narrowed to this release, by the label that the ServiceMonitor adds. */}}
{{- $own := printf `${0}{controller="%s/%s"}` .Release.Namespace .Release.Name }}
{{- $rules = regexReplaceAll `\bpodpick_[a-z_]+` $rules $own | replace `"}{` `",` }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: {{ quote .Release.Name }}, namespace: {{ quote .Release.Namespace }}, labels: {{ toJson .Values.prometheusRule.labels }}}
spec: {{ $rules | fromYaml | toYaml | nindent 2 }}
{{- end }}
