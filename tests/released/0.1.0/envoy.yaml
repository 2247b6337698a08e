# Envoy 1.36 or later with podpick. Made by `podpick render envoy`.
#
#   podpick render module > podpick.wasm
#   podpick controller --endpoint HOST:PORT --endpoint HOST:PORT
#   func-e run -c envoy.yaml        # or: envoy -c envoy.yaml
node: {id: 'podpick', cluster: podpick}
static_resources:
  listeners:
  - name: podpick
    address: {socket_address: {address: '127.0.0.1', port_value: 8080}}
    # A body is held while it is read. This limit and the HTTP/2 window must be above maxBodyBytes.
    per_connection_buffer_limit_bytes: 37748736
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: podpick
          http2_protocol_options: {initial_stream_window_size: 37748736, initial_connection_window_size: 37748736}
          use_remote_address: true    # so that clients cannot set x-envoy-* retry headers
          request_timeout: 300s       # for the upload only
          stream_idle_timeout: 3600s  # a response that does not stream is silent until it is complete
          route_config:
            name: podpick
            request_headers_to_remove: [x-podpick-pool, x-podpick-unbuffered]
            virtual_hosts:
            - name: podpick
              domains: ["*"]
              # Each retry takes the next pod of the list. `reset` would also retry a request that a pod
              # had taken, and so let one crashing prompt take down the whole list.
              retry_policy:
                retry_on: connect-failure,refused-stream,reset-before-request,retriable-status-codes,unavailable
                retriable_status_codes: [503]
                num_retries: 2
                retry_back_off: {base_interval: 0.001s}
              # The filter marks a body as unbuffered when its memory budget cannot cover the retries.
              routes:
              - match: {prefix: /, headers: [{name: x-podpick-unbuffered, present_match: true}]}
                route: {cluster: podpick, timeout: 0s}
                request_body_buffer_limit: 1048576
              - match: {prefix: /}
                route: {cluster: podpick, timeout: 0s}
                request_body_buffer_limit: 75497472
          http_filters:
          - name: podpick
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
              config:
                name: podpick
                configuration:
                  "@type": type.googleapis.com/google.protobuf.StringValue
                  value: '{}'
                allow_on_headers_stop_iteration: true  # without it, every request with a body hangs
                failure_policy: FAIL_RELOAD
                reload_config: {backoff: {base_interval: 0.02s}}  # a worker answers 503 from a trap until its restart
                vm_config:
                  vm_id: podpick  # workers share state under this id
                  runtime: envoy.wasm.runtime.v8
                  code: {local: {filename: 'podpick.wasm'}}
          - name: envoy.filters.http.router
            typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}
  clusters:
  # The filter acts on routes to the clusters `podpick` and `podpick/POOL`, and leaves all others alone.
  - name: podpick
    type: EDS
    eds_cluster_config: &eds
      eds_config:
        initial_fetch_timeout: 2s
        api_config_source:
          api_type: GRPC
          grpc_services:
          - envoy_grpc:
              cluster_name: 'podpick_controller'
              retry_policy: {retry_back_off: {base_interval: 0.1s, max_interval: 0.5s}}
    load_balancing_policy: &policy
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
    # When a pod dies, all of its requests retry at once. By default only three could.
    circuit_breakers: &breakers
      thresholds: [{max_connections: 100000, max_pending_requests: 100000, max_requests: 100000, max_retries: 100000}]
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        common_http_protocol_options: {idle_timeout: 4s}  # vLLM and SGLang close idle connections after 5s
        explicit_http_config: {http_protocol_options: {}}
  - name: 'podpick_controller'
    type: STATIC
    connect_timeout: 1s
    load_assignment:
      cluster_name: 'podpick_controller'
      endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: '127.0.0.1', port_value: 9002}}}}]}]
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config: {http2_protocol_options: {connection_keepalive: {interval: 2s, timeout: 3s}}}
        # The token comes from Envoy's environment, so that no configuration holds it.
        http_filters:
        - name: podpick.token
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
            mutations: {request_mutations: [{append: {header: {key: x-podpick-token, value: '%ENVIRONMENT(PODPICK_TOKEN)%'}}}]}
        - name: envoy.filters.http.upstream_codec
          typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec}
