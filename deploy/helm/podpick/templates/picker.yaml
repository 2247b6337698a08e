{{- /* A pool can name only a Service of its own namespace, so each such namespace gets its own replicas. */}}
{{- $picker := .Values.picker | default dict }}
{{- $name := printf "%s-picker" .Release.Name }}
{{- $labels := dict "app.kubernetes.io/name" "podpick-picker" "app.kubernetes.io/instance" .Release.Name }}
{{- $mesh := eq .Values.auth.mode "mesh" }}
{{- range $picker.services }}
{{- if eq . (printf "%s/%s" $.Release.Namespace $.Release.Name) }}
{{- fail (printf "picker.services: %s is the controller's own Service. Choose another name" .) }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {name: {{ base . | quote }}, namespace: {{ dir . | quote }}, labels: {{ toJson $labels }}}
spec:
  selector: {{ toJson $labels }}
  ports: [{name: grpc-ext-proc, port: 9002, appProtocol: http2}]
{{- end }}
{{- range $namespace := include "podpick.pickerNamespaces" . | fromJsonArray }}
{{- $metadata := dict "name" $name "namespace" . "labels" $labels | toJson }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ $metadata }}
data:
  config.json: {{ mergeOverwrite (dict "failureMode" "FailOpen") ($picker.pluginConfig | default dict) | toJson | toJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{ $metadata }}
spec:
  replicas: {{ dig "replicas" 2 $picker }}
  selector: {matchLabels: {{ toJson $labels }}}
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  template:
    metadata:
      {{- $mode := dict "sidecar.istio.io/inject" (toString $mesh) "istio.io/dataplane-mode" "none" }}
      {{- if and $mesh $.Values.auth.revision }}
      {{- $_ := set $mode "istio.io/rev" $.Values.auth.revision }}
      {{- end }}
      {{- range $key, $value := $.Values.podLabels }}
      {{- $_ := set $mode $key (toString $value) }}
      {{- end }}
      labels: {{ merge $mode $labels | toJson }}
      annotations:
        {{- range $key, $value := $.Values.podAnnotations }}
        {{ quote $key }}: {{ quote $value }}
        {{- end }}
        {{- if not $mesh }}
        # It reads its token only when it starts.
        podpick/token: {{ include "podpick.tenantToken" (dict "token" (include "podpick.tokens" $ | fromJson).current "namespace" .) | sha256sum | trunc 8 | quote }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # A response passes through the picker for as long as it is generated.
      terminationGracePeriodSeconds: 310
      {{- include "podpick.placement" (dict "Values" $.Values "labels" $labels) | nindent 6 }}
      volumes: {{ prepend ($picker.extraVolumes | default list) (dict "name" "config" "configMap" (dict "name" $name)) | toJson }}
      containers:
      - name: picker
        {{- include "podpick.container" $ | nindent 8 }}
        args:
        - picker
        - --listen=:9002
        - --health=:9003
        - --controller={{ include "podpick.host" $ }}:9002
        - --config=/etc/podpick/config.json
        - --grace=300s
        {{- if $picker.plain }}
        - --plain
        {{- end }}
        {{- range $picker.services }}
        {{- if eq (dir .) $namespace }}
        - --service={{ include "podpick.pickerService" . }}
        {{- end }}
        {{- end }}
        {{- range $picker.extraArgs }}
        - {{ quote . }}
        {{- end }}
        env:
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        {{- if $mesh }}
        # The AuthorizationPolicy lets this namespace claim no other.
        - {name: PODPICK_TOKEN, value: "tenant:{{ . }}:mesh"}
        {{- else }}
        - {name: PODPICK_TOKEN, valueFrom: {secretKeyRef: {name: {{ include "podpick.secretName" $ | quote }}, key: {{ ternary "pickerToken" "token" (empty $.Values.auth.existingSecret) }}}}}
        {{- end }}
        {{- range $picker.extraEnv }}
        - {{ toJson . }}
        {{- end }}
        ports: [{name: ext-proc, containerPort: 9002}, {name: health, containerPort: 9003}]
        livenessProbe: {grpc: {port: 9003, service: liveness}}
        readinessProbe: {grpc: {port: 9003, service: readiness}, periodSeconds: 2}
        resources: {{ $picker.resources | default dict | toJson }}
        volumeMounts: {{ prepend ($picker.extraVolumeMounts | default list) (dict "name" "config" "mountPath" "/etc/podpick" "readOnly" true) | toJson }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{ $metadata }}
spec: {maxUnavailable: 1, selector: {matchLabels: {{ toJson $labels }}}}
{{- if $.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ $metadata }}
spec:
  podSelector: {matchLabels: {{ toJson $labels }}}
  policyTypes: [Ingress]
  ingress:
  {{- $callers := append (include "podpick.gatewayNamespaces" $ | fromJsonArray) $namespace }}
  {{- if not (kindIs "slice" $.Values.gatewayNamespaces) }}
  {{- $callers = append $callers "default" }}
  {{- end }}
  - {ports: [{port: 9002}], from: [{{ include "podpick.peer" (uniq $callers) }}]}
  {{- with $picker.from }}
  - {ports: [{port: 9002}, {port: 9003}], from: {{ toJson . }}}
  {{- end }}
{{- end }}
{{- end }}
