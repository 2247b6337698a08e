{{- if not (has .Values.auth.mode (list "token" "mesh")) }}{{ fail "auth.mode must be token or mesh" }}{{ end }}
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
      {{- if $mesh }}
      annotations:
        # Scrapes and the API server have no need to cross the sidecar.
        traffic.sidecar.istio.io/includeOutboundIPRanges: ""
      {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      # A Service named podpick would otherwise set variables that look like ours.
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
      - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {{ include "podpick.selector" . }}}}
      securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
      - name: controller
        image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        args:
        - controller
        - --kube
        - --grpc=:9002
        - --admin=:9090
        - --lease={{ .Release.Namespace }}/{{ .Release.Name }}
        {{- with .Values.watchNamespace }}
        - --namespace={{ . }}
        {{- end }}
        {{- range .Values.extraArgs }}
        - {{ quote . }}
        {{- end }}
        env:
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        {{- $secret := .Values.auth.existingSecret | default (printf "%s-token" .Release.Name) }}
        - {name: PODPICK_HASH_KEY, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: hashKey, optional: true}}}
        {{- if $mesh }}
        - {name: PODPICK_ALLOW_UNAUTHENTICATED, value: "true"}
        {{- else }}
        - {name: PODPICK_TOKEN, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: token}}}
        {{- end }}
        ports: [{name: grpc, containerPort: 9002}, {name: http-admin, containerPort: 9090}]
        livenessProbe: {httpGet: {path: /healthz, port: http-admin}}
        # A standby is ready too, or a rollout would wait for it for ever.
        readinessProbe: {httpGet: {path: /readyz/controller, port: http-admin}, periodSeconds: 2}
        resources: {{ toJson .Values.resources }}
        securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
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
