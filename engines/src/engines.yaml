# The model servers that podpick knows. A page with no engine label is read as the first that it matches.
engines:
  - name: vllm
    waiting: ["vllm:num_requests_waiting"]
    # The others wait for a KV transfer, which says nothing of how full the pod is.
    decodeWaiting: ["vllm:num_requests_waiting_by_reason{reason=capacity}"]
    running: ["vllm:num_requests_running"]
    kvUsage: ["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"]
    capacityTokens: ["vllm:cache_config_info@kv_cache_size_tokens"]
    blockSize: ["vllm:cache_config_info@block_size"]
    totalBlocks: ["vllm:cache_config_info@num_gpu_blocks"]
    offloadTokens: ["vllm:kv_offload_config_info@cpu_kv_cache_size_tokens"]
    offloadBlocks: ["vllm:simple_kv_offload_info@capacity_blocks"]
    ranks: ["vllm:num_requests_running@engine"]
    prefixCaching: ["vllm:cache_config_info@enable_prefix_caching"]
    generatedTokens: ["vllm:generation_tokens_total"]
    countsEachToken: true
    awake: ["vllm:engine_sleep_state{sleep_state=awake}"]
    lora: ["vllm:lora_requests_info"]
    healthPath: /health
  - name: sglang
    # With priority scheduling on, the series without a priority is the total.
    # The last of these includes requests that wait for a KV transfer, so its parts come first.
    waiting:
      - "sglang:num_queue_reqs{priority=}"
      - "sglang_num_queue_reqs{priority=}"
      - sglang_queues_waiting
      - sglang_num_waiting_reqs
    alsoWaiting:
      - "sglang:num_decode_prealloc_queue_reqs{priority=}"
      - "sglang:num_prefill_bootstrap_queue_reqs{priority=}"
      - sglang_disagg_decode_prealloc_queue_reqs
      - sglang_disagg_decode_retracted_queue_reqs
      - sglang_disagg_prefill_bootstrap_queue_reqs
    running: ["sglang:num_running_reqs{priority=}", "sglang_num_running_reqs{priority=}"]
    kvUsage: ["sglang:token_usage", "sglang_token_usage"]
    capacityTokens: ["sglang:max_total_num_tokens", "sglang_max_total_num_tokens"]
    blockSize: ["sglang:page_size", "sglang:cache_config_info@page_size"]
    blocks: ["sglang:num_pages", "sglang:cache_config_info@num_pages"]
    offloadTokens: ["sglang:hicache_host_total_tokens", "sglang_hicache_host_total_tokens"]
    # Only /v1/loads has this name. /metrics lacks the ranks on other nodes, which would then get no requests.
    ranks: ["sglang_num_waiting_reqs@dp_rank"]
    # The second moves only when a request ends. /v1/loads has no count of output, but one of prefill.
    generatedTokens:
      - "sglang:realtime_tokens_total{mode=decode}"
      - "sglang:generation_tokens_total"
      - sglang_total_prefill_uncached_tokens
    # Its /health may generate a token.
    healthPath: /ready
    loadPath: /v1/loads?format=prometheus
    holdsGauges: true
    needsPrefillPod: true
  - name: trtllm-serve
    waiting: [trtllm_num_requests_waiting]
    running: [trtllm_num_requests_running]
    kvUsage: [trtllm_kv_cache_utilization]
    blockSize: [trtllm_kv_cache_tokens_per_block]
    blocks: [trtllm_kv_cache_max_blocks]
    loadPath: /prometheus/metrics
    healthPath: /health
  - name: triton-tensorrt-llm
    waiting: ["nv_trt_llm_request_metrics{request_type=waiting}"]
    running: ["nv_trt_llm_request_metrics{request_type=scheduled}"]
    kvUsage: ["nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type=fraction}"]
    blockSize: ["nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type=tokens_per}"]
    blocks: ["nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type=max}"]
  - name: triton
    # nv_inference_exec_count only ever grows, so it cannot stand for running requests.
    waiting: [nv_inference_pending_request_count]
  - name: llama.cpp
    waiting: ["llamacpp:requests_deferred"]
    running: ["llamacpp:requests_processing"]
    kvUsage: ["llamacpp:kv_cache_usage_ratio"]
    generatedTokens: ["llamacpp:tokens_predicted_total"]
    defaultCapacityTokens: 32768
    healthPath: /health
  - name: ollama
    # It has no metrics, and is known by this list.
    tagsPath: /api/tags
    loadedPath: /api/ps
    defaultTag: latest
    # On /v1/responses it always says 0.
    lacksCachedCount: true
    defaultCapacityTokens: 32768
    healthPath: /api/version
