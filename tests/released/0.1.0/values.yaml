image:
  # Build it from deploy/Dockerfile, and push it where your cluster can pull it.
  repository: podpick
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# One leads, by a Lease. The others are ready, serve the module, and take over within seconds.
replicas: 2
# Follow only this namespace, with a Role there in place of a ClusterRole.
watchNamespace: ""
extraArgs: []
clusterDomain: cluster.local

auth:
  # token: gateways have PODPICK_TOKEN in their environment.
  # mesh: the controller gets an Istio sidecar, and only mutual TLS from gatewayNamespaces reaches its state.
  mode: token
  # A Secret with the key `token`. Without one, the chart makes RELEASE-token and keeps it across upgrades.
  existingSecret: ""

# Where the gateways run. Each gets a copy of the chart's Secret, and may reach the controller.
gatewayNamespaces: [default]

networkPolicy:
  enabled: true
  # Further peers that may reach the admin port, such as Prometheus.
  adminFrom: []

# What `podpick render istio` prints.
envoyFilter:
  enabled: false
  gateway: inference-gateway
  namespace: default
  # Required: the hash of the image's module, from `podpick render module | sha256sum`.
  sha256: ""
  # An oci:// or https:// URL in place of the controller. For oci://, sha256 is the image's digest.
  moduleUrl: ""
  pluginConfig: {}

serviceMonitor:
  enabled: false
  labels: {}

resources:
  requests: {cpu: 250m, memory: 128Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
