{{- /* A gateway's pods may refer to what is here, and could not start without it. So it outlasts the release. */}}
{{- $keep := dict "helm.sh/resource-policy" "keep" | toJson }}
{{- $name := include "podpick.secretName" . }}
{{- $usesToken := eq .Values.auth.mode "token" }}
{{- /* Without a cluster, as under `helm template`, this is empty even of items. */}}
{{- $canKeep := not (empty (lookup "v1" "Secret" .Release.Namespace "")) }}
{{- if and $usesToken (not (or .Values.auth.existingSecret .Values.auth.token $canKeep)) }}
{{- fail "Without a cluster to keep it in, each render would make a new token and lock the gateways out. Set auth.existingSecret, auth.token or auth.mode=mesh." }}
{{- end }}
{{- if and (not .Values.auth.existingSecret) (or .Values.auth.token $canKeep) }}
{{- $tokens := include "podpick.tokens" . | fromJson }}
{{- $gateways := ternary (include "podpick.gatewayNamespaces" . | fromJsonArray) list $usesToken }}
{{- $pickers := ternary (include "podpick.pickerNamespaces" . | fromJsonArray) list $usesToken }}
{{- range concat (list .Release.Namespace) $gateways $pickers | uniq }}
---
apiVersion: v1
kind: Secret
metadata: {name: {{ quote $name }}, namespace: {{ quote . }}, annotations: {{ $keep }}}
data:
  {{- if eq . $.Release.Namespace }}
  hashKey: {{ $tokens.hashKey | b64enc | quote }}
  previousTokens: {{ $tokens.previous | b64enc | quote }}
  {{- end }}
  {{- if or (eq . $.Release.Namespace) (has . $gateways) }}
  token: {{ $tokens.current | b64enc | quote }}
  {{- end }}
  {{- if has . $pickers }}
  pickerToken: {{ include "podpick.tenantToken" (dict "token" $tokens.current "namespace" .) | b64enc | quote }}
  {{- end }}
{{- end }}
{{- end }}
{{- $namespaces := list }}
{{- range include "podpick.gateways" . | fromJsonArray }}
{{- $namespaces = append $namespaces (dir .) }}
{{- end }}
{{- range uniq $namespaces }}
---
# For a Gateway's spec.infrastructure.parametersRef.
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ printf "%s-gateway-defaults" $.Release.Name | quote }}, namespace: {{ quote . }}, annotations: {{ $keep }}}
data:
  deployment: |
    spec:
      template:
        spec:
          containers:
          - name: istio-proxy
            env: [{name: PODPICK_TOKEN, valueFrom: {secretKeyRef: {name: {{ quote $name }}, key: token, optional: true}}}]
            resources: {limits: {memory: 2Gi}}
{{- end }}
