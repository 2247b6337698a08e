{{- $mesh := eq .Values.auth.mode "mesh" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{ include "podpick.metadata" . }}
spec:
  replicas: {{ .Values.replicas }}
  selector: {matchLabels: {{ include "podpick.selector" . }}}
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: podpick
        app.kubernetes.io/instance: {{ .Release.Name | quote }}
        sidecar.istio.io/inject: {{ $mesh | quote }}
        # In ambient mode, connections would come on a port that the NetworkPolicy does not open.
        istio.io/dataplane-mode: none
        {{- if and $mesh .Values.auth.revision }}
        istio.io/rev: {{ quote .Values.auth.revision }}
        {{- end }}
        {{- range $name, $value := .Values.podLabels }}
        {{ quote $name }}: {{ quote $value }}
        {{- end }}
      annotations:
        {{- range $name, $value := .Values.podAnnotations }}
        {{ quote $name }}: {{ quote $value }}
        {{- end }}
        {{- if $mesh }}
        # Scrapes and the API server have no need to cross the sidecar.
        traffic.sidecar.istio.io/includeOutboundIPRanges: ""
        # The sidecar shares its certificates, for scraping pods that take only mutual TLS.
        proxy.istio.io/config: '{"proxyMetadata": {"OUTPUT_CERTS": "/etc/mesh-certificates"}}'
        sidecar.istio.io/userVolumeMount: '[{"name": "mesh-certificates", "mountPath": "/etc/mesh-certificates"}]'
        {{- else }}
        # It reads its tokens only when it starts.
        podpick/tokens: {{ omit (include "podpick.tokens" . | fromJson) "hashKey" | toJson | sha256sum | trunc 8 | quote }}
        {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      # A Service named podpick would otherwise set variables that look like ours.
      enableServiceLinks: false
      {{- include "podpick.placement" (dict "Values" .Values "labels" (include "podpick.selector" . | fromYaml)) | nindent 6 }}
      {{- $volumes := .Values.extraVolumes | default list }}
      {{- $mounts := .Values.extraVolumeMounts | default list }}
      {{- if $mesh }}
      {{- $volumes = append $volumes (dict "name" "mesh-certificates" "emptyDir" (dict "medium" "Memory")) }}
      {{- $mounts = append $mounts (dict "name" "mesh-certificates" "mountPath" "/etc/mesh-certificates" "readOnly" true) }}
      {{- end }}
      volumes: {{ toJson $volumes }}
      containers:
      - name: controller
        {{- include "podpick.container" . | nindent 8 }}
        args:
        - controller
        - --kube
        - --grpc=:9002
        - --admin=:9090
        - --lease={{ .Release.Namespace }}/{{ .Release.Name }}
        {{- range include "podpick.watchedNamespaces" . | fromJsonArray }}
        - --namespace={{ . }}
        {{- end }}
        {{- if .Values.optIn }}
        - --opt-in
        {{- end }}
        {{- range include "podpick.gateways" . | fromJsonArray }}
        - {{ ternary "--istio-gateway" "--pinned-gateway" (empty $.Values.envoyFilter.sha256) }}={{ . }}
        {{- end }}
        {{- range (.Values.picker).services }}
        - --picker-service={{ include "podpick.pickerService" . }}
        {{- end }}
        {{- if $mesh }}
        - --mesh-certificates=/etc/mesh-certificates
        {{- end }}
        {{- if .Values.forbidPoolRouting }}
        - --no-pool-routing
        {{- end }}
        {{- range .Values.extraArgs }}
        - {{ quote . }}
        {{- end }}
        env:
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        {{- $secret := include "podpick.secretName" . }}
        - {name: PODPICK_HASH_KEY, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: hashKey, optional: true}}}
        {{- if $mesh }}
        - {name: PODPICK_ALLOW_UNAUTHENTICATED, value: "true"}
        # Empty if no sidecar was injected. The controller then refuses to start, since nothing would guard it.
        - {name: PODPICK_SIDECAR_STATUS, valueFrom: {fieldRef: {fieldPath: "metadata.annotations['sidecar.istio.io/status']"}}}
        {{- else }}
        - {name: PODPICK_TOKEN, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: token}}}
        - {name: PODPICK_PREVIOUS_TOKENS, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: previousTokens, optional: true}}}
        {{- end }}
        {{- range .Values.extraEnv }}
        - {{ toJson . }}
        {{- end }}
        ports: [{name: grpc, containerPort: 9002}, {name: http-admin, containerPort: 9090}]
        livenessProbe: {httpGet: {path: /healthz, port: http-admin}}
        # A standby is ready too, or a rollout would wait for it for ever.
        readinessProbe: {httpGet: {path: /readyz/controller, port: http-admin}, periodSeconds: 2}
        resources: {{ toJson .Values.resources }}
        volumeMounts: {{ toJson $mounts }}
---
apiVersion: v1
kind: Service
metadata: {{ include "podpick.metadata" . }}
spec:
  selector: {{ include "podpick.selector" . }}
  ports:
  - {name: grpc, port: 9002, appProtocol: grpc}
  - {name: http-admin, port: 9090, appProtocol: http}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{ include "podpick.metadata" . }}
spec: {maxUnavailable: 1, selector: {matchLabels: {{ include "podpick.selector" . }}}}
{{- end }}
