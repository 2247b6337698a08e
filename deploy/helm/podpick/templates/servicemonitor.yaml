{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {name: {{ quote .Release.Name }}, namespace: {{ quote .Release.Namespace }}, labels: {{ toJson .Values.serviceMonitor.labels }}}
spec:
  selector: {matchLabels: {{ include "podpick.selector" . }}}
  # `pod` and `namespace` in our series are the model server's.
  endpoints:
  - port: http-admin
    honorLabels: true
    relabelings: [{action: replace, targetLabel: controller, replacement: "{{ .Release.Namespace }}/{{ .Release.Name }}"}]
{{- end }}
