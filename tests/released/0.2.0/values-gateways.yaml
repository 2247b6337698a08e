# podpick.yaml
image: {repository: registry.example/podpick, tag: "1"}
envoyFilter:
  gateways: [default/inference-gateway]   # any number of them
gatewayNamespaces: []                     # the namespaces of other gateways; the default is [default]
