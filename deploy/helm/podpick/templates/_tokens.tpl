{{- define "podpick.secretName" -}}
{{ .Values.auth.existingSecret | default (printf "%s-token" .Release.Name) }}
{{- end }}

{{/* The release's tokens, as JSON. A new one is random, so they are worked out once for all templates. */}}
{{- define "podpick.tokens" -}}
{{- if not (hasKey . "Tokens") }}
{{- if and .Values.auth.revokePreviousTokens (or .Values.auth.existingSecret .Values.auth.previousTokens) }}
{{- fail "auth.revokePreviousTokens cannot revoke what you list yourself. Empty auth.previousTokens, or the key previousTokens of your Secret" }}
{{- end }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "podpick.secretName" .)).data | default dict }}
{{- $keptToken := $kept.token | default "" | b64dec }}
{{- $token := $keptToken }}
{{- if not .Values.auth.existingSecret }}
{{- $token = .Values.auth.token | default $keptToken | default (randAlphaNum 40) }}
{{- end }}
{{- $previous := concat (.Values.auth.previousTokens | default list) (splitList " " ($kept.previousTokens | default "" | b64dec)) (list $keptToken) }}
{{- $previous = ternary list (without $previous $token | compact | uniq) (not (empty .Values.auth.revokePreviousTokens)) }}
{{- $hashKey := $kept.hashKey | default "" | b64dec | default (printf "hash key %s" (b64enc $token) | sha256sum) }}
{{- $_ := set . "Tokens" (dict "current" $token "previous" (join " " $previous) "hashKey" $hashKey) }}
{{- end }}
{{- toJson .Tokens }}
{{- end }}

{{/* Takes a token and a namespace. It gives what `podpick render tenant-token` does. */}}
{{- define "podpick.tenantToken" -}}
tenant:{{ .namespace }}:{{ printf "podpick tenant %s %s" .namespace .token | sha256sum }}
{{- end }}
