image:
  # `make dist push REGISTRY=...` puts it where your cluster can pull it.
  repository: podpick
  tag: ""  # the chart's appVersion
  digest: ""  # sha256:...
  pullPolicy: IfNotPresent
  pullSecrets: []

# One leads, by a Lease. The others are ready, serve the module, and take over within seconds.
replicas: 2
# Follow only these namespaces, with a Role in each in place of a ClusterRole.
watchNamespaces: []
# Another way to name one.
watchNamespace: ""
# Follow only the InferencePools that are annotated podpick/pool: "true".
optIn: false
# Ignore the routing that owners set on their pools.
forbidPoolRouting: false
clusterDomain: cluster.local

auth:
  # token: gateways have PODPICK_TOKEN in their environment.
  # mesh: the controller gets an Istio sidecar, and only mutual TLS from gatewayNamespaces reaches its state.
  mode: token
  # A Secret with the key `token`, in this namespace and the gateways'. Without one, the chart makes RELEASE-token.
  existingSecret: ""
  # The token for that Secret. Without one, the chart makes one up and keeps it, which `helm template` cannot do.
  token: ""
  # When the token changes, the controller goes on accepting the old one. `helm template` cannot read that, so list it here.
  previousTokens: []
  # Set it for one upgrade, once no gateway has an old token.
  revokePreviousTokens: false
  # In mesh mode: the revision of Istio that injects the sidecar, if there is no default one.
  revision: ""

# Where gateways run, besides those of envoyFilter. Each gets the token for all pools, and may reach the controller and the
# pickers. If it is unset, and the release has no Gateway and no picker, it is [default].
gatewayNamespaces: null

networkPolicy:
  enabled: true
  # Further peers that may reach the admin port, such as Prometheus.
  adminFrom: []

envoyFilter:
  # The Istio Gateways to put podpick on, as NAMESPACE/NAME. The controller may change their EnvoyFilters.
  gateways: []
  pluginConfig: {}
  # Pins the module by its hash. Helm then writes the EnvoyFilters itself, and each upgrade needs a new hash.
  sha256: ""
  # With sha256: an oci:// or https:// URL in place of the controller. For oci://, sha256 is the image's digest.
  moduleUrl: ""
  # Another way to name one Gateway.
  enabled: false
  gateway: inference-gateway
  namespace: default

# For gateways that call an endpoint picker over ext_proc.
picker:
  # The Services to make, as NAMESPACE/NAME. A pool names one of its own namespace in endpointPickerRef, with port 9002.
  services: []
  # NetworkPolicy peers that may call the pickers and check their health, besides their own namespace. They get no token.
  from: []
  replicas: 2
  # Speak no TLS. Istio needs this, or a DestinationRule for each Service.
  plain: false
  pluginConfig: {}
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 2Gi}
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

serviceMonitor:
  enabled: false
  labels: {}
# The alerts of deploy/monitoring. With the ServiceMonitor, they cover this release alone.
prometheusRule:
  enabled: false
  labels: {}

# For the controller.
resources:
  requests: {cpu: 250m, memory: 128Mi}
  limits: {memory: 512Mi}
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# For the controller and the pickers.
podLabels: {}
podAnnotations: {}
# For OpenShift, which refuses a pod that names its own user.
platformAssignsUser: false
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# By default, replicas are spread over nodes where that is possible. An entry without a labelSelector gets its Deployment's.
topologySpreadConstraints: []
