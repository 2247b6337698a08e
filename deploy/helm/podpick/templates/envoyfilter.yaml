{{- with .Values.envoyFilter }}
{{- if .enabled }}
{{- $sha256 := required "envoyFilter.sha256 is required: run `podpick render module | sha256sum` with the image's binary" .sha256 }}
{{- $host := printf "%s.%s.svc.%s" $.Release.Name $.Release.Namespace $.Values.clusterDomain }}
{{- $config := dict "spareAttempts" 5 "failureMode" "FailOpen" "retryOn" "connect-failure,refused-stream,reset-before-request,retriable-status-codes" "controller" (dict "cluster" (printf "outbound|9002||%s" $host)) }}
{{- $config = mergeOverwrite $config .pluginConfig }}
{{- $removals := list }}
{{- range $.Files.Get "files/owned-headers.json" | fromJsonArray }}
{{- $removals = append $removals (dict "remove" .) }}
{{- end }}
{{- $values := dict "remove_owned_headers" $removals
  "name" (printf "podpick-%s" .gateway) "gateway" .gateway "namespace" .namespace "controller" $host
  "module_cluster" (printf "outbound|9090||%s" $host) "sha256" $sha256 "grpc_port" 9002
  "module_url" (.moduleUrl | default (printf "http://%s:9090/modules/%s/podpick.wasm" $host $sha256))
  "plugin_config" (toJson $config) "buffer_limit" (add ($config.maxBodyBytes | default 33554432) 4194304) }}
{{- $text := $.Files.Get "files/envoyfilter.yaml.in" }}
{{- range $key, $value := $values }}
{{- $text = replace (printf "${%s}" $key) (toJson $value) $text }}
{{- end }}
{{ $text }}
{{- end }}
{{- end }}
