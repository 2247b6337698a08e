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
      {{- if $mesh }}
      annotations:
        # Scrapes and the API server have no need to cross the sidecar.
        traffic.sidecar.istio.io/includeOutboundIPRanges: ""
        # The sidecar shares its certificates, for scraping pods that take only mutual TLS.
        proxy.istio.io/config: '{"proxyMetadata": {"OUTPUT_CERTS": "/etc/mesh-certificates"}}'
        sidecar.istio.io/userVolumeMount: '[{"name": "mesh-certificates", "mountPath": "/etc/mesh-certificates"}]'
      {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      # A Service named podpick would otherwise set variables that look like ours.
      enableServiceLinks: false
      {{- include "podpick.placement" . | nindent 6 }}
      topologySpreadConstraints:
      - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {{ include "podpick.selector" . }}}}
      {{- if $mesh }}
      volumes: [{name: mesh-certificates, emptyDir: {medium: Memory}}]
      {{- end }}
      containers:
      - name: controller
        {{- include "podpick.container" . | nindent 8 }}
        args:
        - controller
        - --kube
        - --grpc=:9002
        - --admin=:9090
        - --lease={{ .Release.Namespace }}/{{ .Release.Name }}
        {{- with .Values.watchNamespace }}
        - --namespace={{ . }}
        {{- end }}
        {{- range include "podpick.keptGateways" . | fromJsonArray }}
        - --istio-gateway={{ . }}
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
        {{- end }}
        ports: [{name: grpc, containerPort: 9002}, {name: http-admin, containerPort: 9090}]
        livenessProbe: {httpGet: {path: /healthz, port: http-admin}}
        # A standby is ready too, or a rollout would wait for it for ever.
        readinessProbe: {httpGet: {path: /readyz/controller, port: http-admin}, periodSeconds: 2}
        resources: {{ toJson .Values.resources }}
        {{- if $mesh }}
        volumeMounts: [{name: mesh-certificates, mountPath: /etc/mesh-certificates, readOnly: true}]
        {{- end }}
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
