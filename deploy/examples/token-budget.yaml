# A budget of tokens for each tenant, with Envoy's rate limit filter. docs/operations.md#a-token-budget-for-each-tenant says how it works.
#
# Add this to the `http_filters` of `podpick render envoy`, ahead of podpick, and set `annotations: true` in
# plugin_config. It needs a cluster `rate_limits` that leads to a rate limit service, such as envoyproxy/ratelimit.
# Your own authentication must set `x-tenant`, and remove a client's.
name: envoy.filters.http.ratelimit
typed_config:
  "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
  domain: tokens
  timeout: 1s
  rate_limit_service:
    transport_api_version: V3
    grpc_service: {envoy_grpc: {cluster_name: rate_limits}}
  rate_limits:
  # Before a request, ask whether the tenant has any budget left.
  - actions: [{request_headers: {header_name: x-tenant, descriptor_key: tenant}}]
    hits_addend: {number: 0}
  # After it, charge its tokens. Behind `podpick picker`, the format is "%DYNAMIC_METADATA(podpick:total_tokens)%".
  - actions: [{request_headers: {header_name: x-tenant, descriptor_key: tenant}}]
    hits_addend: {format: "%FILTER_STATE(wasm.podpick.total_tokens:PLAIN)%"}
    apply_on_stream_done: true
