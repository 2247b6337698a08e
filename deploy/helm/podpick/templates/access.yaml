{{- $gateways := include "podpick.gatewayNamespaces" . | fromJsonArray }}
{{- $pickers := include "podpick.pickerNamespaces" . | fromJsonArray }}
{{- if eq .Values.auth.mode "mesh" }}
---
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata: {{ include "podpick.metadata" . }}
spec:
  selector: {matchLabels: {{ include "podpick.selector" . }}}
  mtls: {mode: STRICT}
  # Istio's agent fetches the module without the mesh's certificate.
  portLevelMtls: {"9090": {mode: PERMISSIVE}}
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {{ include "podpick.metadata" . }}
spec:
  selector: {matchLabels: {{ include "podpick.selector" . }}}
  rules:
  {{- with $gateways }}
  - from: [{source: {namespaces: {{ toJson . }}}}]
    to: [{operation: {ports: ["9002"]}}]
  {{- end }}
  {{- range $pickers }}
  - from: [{source: {namespaces: [{{ quote . }}]}}]
    to: [{operation: {ports: ["9002"]}}]
    when: [{key: "request.headers[x-podpick-token]", values: ["tenant:{{ . }}:mesh"]}]
  {{- end }}
  - to: [{operation: {ports: ["9090"], methods: [GET]}}]
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ include "podpick.metadata" . }}
spec:
  podSelector: {matchLabels: {{ include "podpick.selector" . }}}
  policyTypes: [Ingress]
  ingress:
  {{- with $gateways }}
  - {ports: [{port: 9002}, {port: 9090}], from: [{{ include "podpick.peer" . }}]}
  {{- end }}
  {{- with $pickers }}
  # The admin port's metrics tell of all tenants.
  - {ports: [{port: 9002}], from: [{{ include "podpick.peer" . }}]}
  {{- end }}
  # A standby asks the leader.
  - {ports: [{port: 9090}], from: [{podSelector: {matchLabels: {{ include "podpick.selector" . }}}}]}
  {{- with .Values.networkPolicy.adminFrom }}
  - {ports: [{port: 9090}], from: {{ toJson . }}}
  {{- end }}
{{- end }}
