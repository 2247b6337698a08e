# Prometheus rules for the controller's /metrics. docs/operations.md#troubleshooting says what to do about each.
groups:
- name: podpick
  rules:
  - alert: PodpickPicksIgnored
    expr: max by (namespace, pool) (podpick_picks_ignored) == 1
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: Envoy does not follow podpick's lists for {{ $labels.pool }}
      description: Most likely the pool's cluster has no override_host policy, or reads the list from somewhere else.
  - alert: PodpickPoolBypassed
    expr: |
      sum by (namespace, pool) (podpick_running) > 0
      unless sum by (namespace, pool) (podpick_in_flight + rate(podpick_served_total[10m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: The pods of {{ $labels.pool }} have requests, and none came through podpick
      description: Most likely the filter is not on the route, or its module could not be fetched.
  - alert: PodpickNoGateways
    # A standby has none, so this takes the highest of the replicas.
    expr: max by (namespace, job) (podpick_gateways) == 0
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: No gateway is connected to the controller {{ $labels.namespace }}/{{ $labels.job }}
  - alert: PodpickGatewayMissing
    expr: max by (namespace, gateway, pod) (podpick_gateway_missing) == 1
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.pod }} of the Gateway {{ $labels.gateway }} does not run podpick's current module"
      description: Its requests may be going by round robin. `podpick status` gives the cause.
  - alert: PodpickPickerLost
    expr: max by (namespace, pool) (podpick_picker_lost) == 1
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: No picker of {{ $labels.namespace }}/{{ $labels.pool }} is connected
      description: Its requests fail, or go by round robin if the pool fails open.
  - alert: PodpickControllerDown
    # Where other controllers go on, one is missed for a day after it was last seen.
    expr: |
      (max by (namespace, job) (max_over_time(podpick_gateways[1d])) unless max by (namespace, job) (podpick_gateways))
      or on () absent(podpick_gateways)
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: The controller is not being scraped
      description: Gateways go on with the last pods that they heard of.
  - alert: PodpickGatewayBehind
    expr: max by (gateway) (podpick_gateway_lag_seconds) > 30
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.gateway }} has not held the current version for 30 seconds"
  - alert: PodpickControllerErrors
    expr: max by (namespace, job) (podpick_errors) > 0 or min by (namespace, job) (podpick_pool_healthy) == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The controller reports an error, which `podpick status` shows
  - alert: PodpickPoolEmpty
    expr: sum by (namespace, pool) (rate(podpick_refused_total{reason="no_endpoints"}[5m])) > 0
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: Requests for {{ $labels.pool }} are refused, since no pod can take them
  - alert: PodpickNoUsablePods
    expr: max by (namespace, pool) (podpick_usable) == 0
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.pool }} has ready pods, and none of them is usable"
  - alert: PodpickPodUnhealthy
    expr: max by (namespace, pool, address) (podpick_silent + podpick_failing) > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.address }} of {{ $labels.pool }} is silent, or keeps failing requests"
  - alert: PodpickShedding
    expr: sum by (namespace, pool) (rate(podpick_refused_total{reason!="no_endpoints"}[5m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.pool }} is saturated, and requests get 429"
