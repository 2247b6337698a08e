{{- $settings := .Values.envoyFilter }}
{{- if and $settings.moduleUrl (not $settings.sha256) }}
{{- fail "envoyFilter.moduleUrl needs envoyFilter.sha256: the module's hash, or for oci:// the image's digest" }}
{{- end }}
{{- range include "podpick.gateways" . | fromJsonArray }}
{{- $name := printf "podpick-%s" (base .) }}
{{- /*
Helm removes patches that it has written before, and the gateway would be without podpick until a controller leads. So when
a pinned or hand-made filter passes to the controller, Helm writes what is there, in this upgrade and in all later ones.
*/}}
{{- $live := lookup "networking.istio.io/v1alpha3" "EnvoyFilter" (dir .) $name }}
{{- $marks := ($live.metadata).annotations | default dict }}
{{- $wasPinned := or (not (hasKey $marks "podpick/plugin-config")) (hasKey $marks "podpick/was-pinned") }}
{{- $keptPatches := and $wasPinned ($live.spec).configPatches }}
---
# Puts podpick in place of the EPP for every InferencePool on one Gateway.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: {{ quote $name }}
  namespace: {{ dir . | quote }}
  annotations:
    # Keeps the controller's cluster on the gateway under PILOT_FILTER_GATEWAY_CLUSTER_CONFIG.
    envoyfilter.istio.io/referenced-services: {{ include "podpick.host" $ | quote }}
    {{- if not $settings.sha256 }}
    # The controller fills in the patches, once it can serve its module.
    podpick/plugin-config: {{ $settings.pluginConfig | default dict | toJson | toJson }}
    {{- if $keptPatches }}
    podpick/was-pinned: "true"
    {{- end }}
    {{- end }}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: Gateway, name: {{ base . | quote }}}]
  priority: -10
  {{- if $settings.sha256 }}
  {{- include "podpick.pinnedPatches" $ | trim | nindent 2 }}
  {{- else if $keptPatches }}
  configPatches: {{ toJson $keptPatches }}
  {{- end }}
{{- end }}
