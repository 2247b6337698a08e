# For `promtool test rules`.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
- name: a healthy leader and its standby raise nothing
  interval: 1m
  input_series:
  - {series: 'podpick_gateways{instance="leader"}', values: 2x20}
  - {series: 'podpick_gateways{instance="standby"}', values: 0x20}
  - {series: 'podpick_picks_ignored{pool="p"}', values: 0x20}
  - {series: 'podpick_running{pool="p", address="a"}', values: 3x20}
  - {series: 'podpick_in_flight{pool="p", address="a"}', values: 0x20}
  - {series: 'podpick_served_total{pool="p", address="a"}', values: 0+9x20}
  promql_expr_test:
  - {expr: ALERTS, eval_time: 20m, exp_samples: []}
- name: traffic that podpick does not steer raises an alert
  interval: 1m
  input_series:
  - {series: podpick_gateways, values: 1x20}
  - {series: 'podpick_picks_ignored{pool="p"}', values: 1x20}
  - {series: 'podpick_running{pool="q", address="a"}', values: 3x20}
  - {series: 'podpick_in_flight{pool="q", address="a"}', values: 0x20}
  - {series: 'podpick_served_total{pool="q", address="a"}', values: 5x20}
  promql_expr_test:
  - expr: count by (alertname, pool) (ALERTS{alertstate="firing"})
    eval_time: 20m
    exp_samples:
    - {labels: '{alertname="PodpickPicksIgnored", pool="p"}', value: 1}
    - {labels: '{alertname="PodpickPoolBypassed", pool="q"}', value: 1}
- name: a gateway pod without the module raises an alert that names it
  interval: 1m
  input_series:
  - {series: podpick_gateways, values: 1x5}
  - {series: 'podpick_gateway_missing{namespace="a", gateway="gw", pod="gw-2"}', values: 1x5}
  promql_expr_test:
  - expr: count by (alertname, pod) (ALERTS{alertstate="firing"})
    eval_time: 3m
    exp_samples: [{labels: '{alertname="PodpickGatewayMissing", pod="gw-2"}', value: 1}]
- name: the loss of one release's controller or gateways, or of one namespace's pickers, shows while the others are well
  interval: 1m
  input_series:
  - {series: 'podpick_gateways{namespace="well", job="podpick"}', values: 2x20}
  - {series: 'podpick_gateways{namespace="dead", job="podpick"}', values: 2x3 stale}
  - {series: 'podpick_gateways{namespace="lonely", job="podpick"}', values: 0x20}
  - {series: 'podpick_picker_lost{namespace="a", pool="llama"}', values: 0x20}
  - {series: 'podpick_picker_lost{namespace="b", pool="llama"}', values: 1x20}
  promql_expr_test:
  - expr: count by (alertname, namespace) (ALERTS{alertstate="firing"})
    eval_time: 15m
    exp_samples:
    - {labels: '{alertname="PodpickControllerDown", namespace="dead"}', value: 1}
    - {labels: '{alertname="PodpickNoGateways", namespace="lonely"}', value: 1}
    - {labels: '{alertname="PodpickPickerLost", namespace="b"}', value: 1}
