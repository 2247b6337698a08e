# The model servers that podpick knows. A page with no engine label is read as the first that it matches.
engines:
  - name: vllm
    waiting: ["vllm:num_requests_waiting"]
    running: ["vllm:num_requests_running"]
    kvUsage: ["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"]
    blockSize: ["vllm:cache_config_info@block_size"]
    blocks: ["vllm:cache_config_info@num_gpu_blocks"]
    lora: ["vllm:lora_requests_info"]
  - name: sglang
    # With priority scheduling on, the series without a priority is the total.
    waiting: ["sglang:num_queue_reqs{priority=}", "sglang_num_queue_reqs{priority=}"]
    running: ["sglang:num_running_reqs{priority=}", "sglang_num_running_reqs{priority=}"]
    kvUsage: ["sglang:token_usage", "sglang_token_usage"]
    capacityTokens: ["sglang:max_total_num_tokens", "sglang_max_total_num_tokens"]
    blockSize: ["sglang:page_size", "sglang:cache_config_info@page_size"]
    blocks: ["sglang:num_pages", "sglang:cache_config_info@num_pages"]
  - name: trtllm-serve
    waiting: [trtllm_num_requests_waiting]
    running: [trtllm_num_requests_running]
    kvUsage: [trtllm_kv_cache_utilization]
    blockSize: [trtllm_kv_cache_tokens_per_block]
    blocks: [trtllm_kv_cache_max_blocks]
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
