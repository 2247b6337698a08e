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
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $token := .Values.auth.token | default "" | b64enc | default $kept.token | default (randAlphaNum 40 | b64enc) }}
---
apiVersion: v1
kind: Secret
metadata: {name: {{ quote $name }}, namespace: {{ quote .Release.Namespace }}, annotations: {{ $keep }}}
data: {token: {{ quote $token }}, hashKey: {{ $kept.hashKey | default (printf "hash key %s" $token | sha256sum | b64enc) | quote }}}
{{- if $usesToken }}
{{- range without (include "podpick.gatewayNamespaces" . | fromJsonArray) .Release.Namespace }}
---
apiVersion: v1
kind: Secret
metadata: {name: {{ quote $name }}, namespace: {{ quote . }}, annotations: {{ $keep }}}
data: {token: {{ quote $token }}}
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
