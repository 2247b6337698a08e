# Envoy 1.36 or later with podpick. Made by `podpick render envoy`.
#
#   podpick render module > podpick.wasm
#   podpick controller --endpoint HOST:PORT --endpoint HOST:PORT
#   func-e run -c envoy.yaml        # or: envoy -c envoy.yaml
#
# The filter acts on routes to the clusters `podpick` and `podpick/POOL`, and leaves all others alone.
# It marks a body as unbuffered when that passes through unread.
node: {id: podpick, cluster: podpick}
overload_manager:
  refresh_interval: 0.25s
  resource_monitors:
  - name: envoy.resource_monitors.fixed_heap
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.resource_monitors.fixed_heap.v3.FixedHeapConfig
      max_heap_size_bytes: 2684354560 # The last defence against many clients at once.
  actions:
  - name: envoy.overload_actions.stop_accepting_requests
    triggers: [{name: envoy.resource_monitors.fixed_heap, threshold: {value: 0.9}}]
  - name: envoy.overload_actions.reduce_timeouts
    triggers: [{name: envoy.resource_monitors.fixed_heap, threshold: {value: 0.9}}]
    typed_config:
      "@type": type.googleapis.com/envoy.config.overload.v3.ScaleTimersOverloadActionConfig
      timer_scale_factors: [{timer: HTTP_DOWNSTREAM_STREAM_IDLE, min_timeout: 10s}, {timer: HTTP_DOWNSTREAM_CONNECTION_IDLE, min_timeout: 2s}]
  - name: envoy.overload_actions.stop_accepting_connections
    triggers: [{name: envoy.resource_monitors.fixed_heap, threshold: {value: 1.0}}]
static_resources:
  listeners:
  - name: podpick
    address: {socket_address: {address: "127.0.0.1", port_value: 8080}}
    per_connection_buffer_limit_bytes: 37748736 # Before Envoy 1.37, this and the HTTP/2 window must be above maxBodyBytes.
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: podpick
          http_protocol_options: {accept_http_10: true, default_host_for_http_10: podpick, ignore_http_11_upgrade: [{prefix: TLS/, ignore_case: true}]}
          http2_protocol_options: {max_concurrent_streams: 1024, initial_stream_window_size: 37748736, initial_connection_window_size: 37748736}
          upgrade_configs: [{upgrade_type: websocket}]
          early_header_mutation_extensions:
          - name: podpick.strip # Routes match on these headers before the filter can remove them.
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
              mutations: [{remove: x-podpick-pool}, {remove: x-podpick-fallback-pool}, {remove: x-podpick-unbuffered}]
          use_remote_address: true # Keeps clients from setting x-envoy-* retry headers.
          request_timeout: 900s # For the upload, and any wait in podpick's queue.
          stream_idle_timeout: 3600s # A response that does not stream is silent until it is complete.
          local_reply_config:
            mappers:
            - filter: {response_flag_filter: {flags: [UF, UH, UC, UR, UPE]}}
              body_format_override:
                json_format:
                  error:
                    message: "podpick: no pod answered: %LOCAL_REPLY_BODY%"
                    type: server_error
                    code: no_pod_answered # Clients get an error in the shape that they know.
          route_config:
            name: podpick
            request_headers_to_remove: [x-podpick-pool, x-podpick-fallback-pool, x-podpick-unbuffered]
            virtual_hosts:
            - name: podpick
              domains: ["*"]
              retry_policy:
                retry_on: connect-failure,refused-stream,reset-before-request,retriable-status-codes,unavailable,retriable-headers # The filter adds `reset` where its gate keeps a crashing prompt to two pods.
                retriable_headers: [{name: x-podpick-retry, present_match: true}]
                retriable_status_codes: [503]
                num_retries: 2 # Each retry takes the next pod of the list.
                retry_back_off: {base_interval: 0.001s, max_interval: 0.002s}
                host_selection_retry_max_attempts: 20 # Past the end of the list (spareAttempts), Envoy takes pods that it has not tried.
                retry_host_predicate:
                - name: envoy.retry_host_predicates.previous_hosts
                  typed_config: {"@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate}
              routes:
              - match: {prefix: /, headers: [{name: x-podpick-unbuffered, present_match: true}]}
                route: {cluster: podpick, timeout: 0s, auto_host_rewrite: true}
                request_body_buffer_limit: 1048576
              - match: {prefix: /}
                route: {cluster: podpick, timeout: 0s, auto_host_rewrite: true}
                request_body_buffer_limit: 75497472
          http_filters:
          - name: podpick
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
              config:
                name: podpick
                configuration: {"@type": type.googleapis.com/google.protobuf.StringValue, value: "{\"spareAttempts\":5}"}
                allow_on_headers_stop_iteration: true # Without this, every request with a body hangs.
                failure_policy: FAIL_RELOAD # A worker answers 503 from a trap until its restart, hence the short backoff.
                reload_config: {backoff: {base_interval: 0.02s}}
                vm_config:
                  vm_id: podpick # Workers share state under this id.
                  runtime: envoy.wasm.runtime.v8
                  code: {local: {filename: podpick.wasm}}
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
              upstream_http_filters:
              - name: podpick.gate
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
                  config:
                    name: podpick.gate
                    configuration: {"@type": type.googleapis.com/google.protobuf.StringValue, value: gate}
                    allow_on_headers_stop_iteration: true # Without this, every request with a body hangs.
                    failure_policy: FAIL_RELOAD # A worker answers 503 from a trap until its restart, hence the short backoff.
                    reload_config: {backoff: {base_interval: 0.02s}}
                    vm_config:
                      vm_id: podpick # Workers share state under this id.
                      runtime: envoy.wasm.runtime.v8
                      code: {local: {filename: podpick.wasm}}
              - name: envoy.filters.http.upstream_codec
                typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec}
  clusters:
  - name: podpick
    type: EDS
    eds_cluster_config:
      eds_config:
        initial_fetch_timeout: 2s
        api_config_source:
          api_type: GRPC
          grpc_services:
          - envoy_grpc: {cluster_name: podpick_controller, retry_policy: {retry_back_off: {base_interval: 0.1s, max_interval: 0.5s}}}
    load_balancing_policy:
      policies:
      - typed_extension_config:
          name: envoy.load_balancing_policies.override_host
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.override_host.v3.OverrideHost
            override_host_sources: [{header: x-gateway-destination-endpoint}]
            fallback_policy:
              policies:
              - typed_extension_config:
                  name: envoy.load_balancing_policies.least_request
                  typed_config: {"@type": type.googleapis.com/envoy.extensions.load_balancing_policies.least_request.v3.LeastRequest}
    connect_timeout: 3s
    upstream_connection_options:
      tcp_keepalive: {keepalive_time: 4, keepalive_interval: 2, keepalive_probes: 3}
    circuit_breakers:
      thresholds:
      - max_connections: 100000
        max_pending_requests: 100000
        max_requests: 100000
        max_retries: 100000 # When a pod dies, all of its requests retry at once. By default only three could.
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        common_http_protocol_options:
          idle_timeout: 4s # vLLM and SGLang close idle connections after 5s.
        explicit_http_config: {http_protocol_options: {}}
  - name: podpick_controller
    type: STATIC
    connect_timeout: 1s
    load_assignment:
      cluster_name: podpick_controller
      endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: "127.0.0.1", port_value: 9002}}}}]}]
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config: {http2_protocol_options: {connection_keepalive: {interval: 2s, timeout: 3s}}}
        http_filters:
        - name: podpick.token # The token comes from Envoy's environment, so that no configuration holds it.
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
            mutations: {request_mutations: [{append: {header: {key: x-podpick-token, value: "%ENVIRONMENT(PODPICK_TOKEN)%"}}}]}
        - name: envoy.filters.http.upstream_codec
          typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec}
