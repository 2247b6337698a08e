//! The built-in mappings, on pages that are cut down to what matters.

use podpick_wire::state::Load;

use crate::{Engines, Gauges, Hints, LoraHistory, Page};

/// The engine, its load, and whether it is asleep.
fn read_with(text: &str, hints: &Hints, lora: &mut LoraHistory) -> Result<(String, Load, bool), String> {
    let (engines, mut page) = (Engines::new(Vec::new()), Page::default());
    page.feed(format!("{text}\n").as_bytes(), engines.names());
    let Gauges { engine, load, is_asleep, .. } = engines.read(&page, hints, lora)?;
    Ok((engine.name.clone(), load, is_asleep))
}

/// The engine, and its waiting, running, KV usage and capacity.
fn read(text: &str, label: Option<&str>) -> Result<(String, [f64; 4]), String> {
    let hints = Hints { engine: label.map(Into::into), only_decodes: false };
    let (engine, load, _) = read_with(text, &hints, &mut LoraHistory::default())?;
    Ok((
        engine,
        [load.waiting.into(), load.running.into(), load.kv_usage.into(), load.capacity_tokens as f64],
    ))
}

#[test]
fn each_server_is_told_by_its_page() {
    let vllm = r#"vllm:num_requests_waiting{engine="0"} 1
            vllm:num_requests_waiting{engine="1"} 2
            vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 50
            vllm:num_requests_running{engine="0"} 4.0
            vllm:kv_cache_usage_perc{engine="0"} 0.25
            vllm:kv_cache_usage_perc{engine="1"} 0.75
            vllm:gpu_cache_usage_perc{engine="0"} 0.25
            vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="100"} 1
            vllm:cache_config_info{block_size="16",engine="1",num_gpu_blocks="100"} 1"#;
    let old_vllm =
        "vllm:gpu_cache_usage_perc 0.5\nvllm:cache_config_info{block_size=\"16\",num_gpu_blocks=\"None\"} 1";
    let sglang = r#"sglang:num_queue_reqs{tp_rank="0",dp_rank="0"} 3
            sglang:num_queue_reqs{tp_rank="1",dp_rank="0"} 3
            sglang:num_queue_reqs{tp_rank="2",dp_rank="1"} 1
            sglang:num_running_reqs{priority=""} 5
            sglang:num_running_reqs{priority="1"} 5
            sglang:token_usage 0.5
            sglang:page_size 2
            sglang:num_pages 50"#;
    let triton = r#"nv_inference_pending_request_count{model="a"} 9
            nv_trt_llm_request_metrics{request_type="waiting"} 1
            nv_trt_llm_request_metrics{request_type="scheduled"} 2
            nv_trt_llm_request_metrics{request_type="max"} 64
            nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="fraction"} 0.5
            nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="tokens_per"} 64
            nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="max"} 10"#;
    let trtllm =
        "trtllm_num_requests_waiting 1\ntrtllm_kv_cache_tokens_per_block 32\ntrtllm_kv_cache_max_blocks 2";
    for (page, engine, numbers) in [
        (vllm, "vllm", [3.0, 4.0, 0.5, 1600.0]),
        (
            &vllm.replace("num_gpu_blocks=\"100\"", "kv_cache_size_tokens=\"900\""),
            "vllm",
            [3.0, 4.0, 0.5, 1800.0],
        ),
        (
            "sglang_num_waiting_reqs{dp_rank=\"0\"} 1\nsglang_num_waiting_reqs{dp_rank=\"1\"} 2\nsglang_token_usage 0.5",
            "sglang",
            [3.0, 0.0, 0.5, 0.0],
        ),
        (
            "sglang:num_queue_reqs 1\nsglang:num_decode_prealloc_queue_reqs 2\nsglang:num_prefill_bootstrap_queue_reqs 4",
            "sglang",
            [7.0, 0.0, 0.0, 0.0],
        ),
        (old_vllm, "vllm", [0.0, 0.0, 0.5, 0.0]),
        (sglang, "sglang", [4.0, 5.0, 0.5, 100.0]),
        (triton, "triton-tensorrt-llm", [1.0, 2.0, 0.5, 640.0]),
        (trtllm, "trtllm-serve", [1.0, 0.0, 0.0, 64.0]),
        ("nv_inference_pending_request_count 9\nnv_inference_exec_count 77", "triton", [9.0, 0.0, 0.0, 0.0]),
        (
            "llamacpp:requests_processing 2\nllamacpp:requests_deferred 1",
            "llama.cpp",
            [1.0, 2.0, 0.0, 32768.0],
        ),
    ] {
        assert_eq!(read(page, None), Ok((engine.into(), numbers)));
    }
}

#[test]
fn vllm_tells_of_sleep_its_prefix_cache_and_why_requests_wait() {
    let page = r#"vllm:num_requests_waiting 6
            vllm:num_requests_waiting_by_reason{reason="capacity"} 1
            vllm:num_requests_waiting_by_reason{reason="deferred"} 5
            vllm:engine_sleep_state{sleep_state="awake"} 0
            vllm:engine_sleep_state{sleep_state="discard_all"} 1
            vllm:cache_config_info{block_size="16",enable_prefix_caching="False"} 1"#;
    for (only_decodes, waiting) in [(false, 6), (true, 1)] {
        let hints = Hints { engine: None, only_decodes };
        let (_, load, is_asleep) = read_with(page, &hints, &mut LoraHistory::default()).unwrap();
        assert_eq!((load.waiting, load.lacks_prefix_cache, is_asleep), (waiting, true, true));
    }
}

#[test]
fn the_current_adapters_are_those_of_the_series_that_changed() {
    let history = &mut LoraHistory::default();
    let mut adapters = |empty: f64, one: f64| {
        let series = |names, value| {
            format!("vllm:lora_requests_info{{max_lora=\"2\",running_lora_adapters=\"{names}\"}} {value}\n")
        };
        let page = format!("vllm:num_requests_running 1\n{}{}", series("", empty), series("sql", one));
        read_with(&page, &Hints::default(), history).unwrap().1.lora.unwrap().active.len()
    };
    // Two API processes have each written the empty set, and one the other.
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let old = 2.0 * (now - 100.0);
    assert_eq!([adapters(old, now), adapters(old + 1.0, now), adapters(old + 1.0, now)], [1, 0, 0]);
}

#[test]
fn a_label_decides_between_engines_and_an_unknown_label_leaves_it_to_the_page() {
    let page = "vllm:num_requests_waiting 1\nsglang:num_queue_reqs 2";
    assert_eq!(read(page, Some("SGLang")).unwrap().1[0], 2.0);
    assert_eq!(read(page, Some("homegrown")).unwrap().1[0], 1.0);
    assert!(read(page, Some("triton")).unwrap_err().contains("gauge of triton"));
}

#[test]
fn absurd_values_count_as_missing() {
    for value in ["NaN", "+Inf", "-1", "1e30"] {
        let page = format!("vllm:num_requests_waiting {value}\nvllm:kv_cache_usage_perc {value}");
        assert!(read(&page, None).is_err());
        assert_eq!(
            read(&format!("{page}\nvllm:num_requests_running 2"), None).unwrap().1,
            [0.0, 2.0, 0.0, 0.0]
        );
    }
}

#[test]
fn requests_that_wait_for_a_kv_transfer_are_not_in_sglangs_queue() {
    let page =
        "sglang_num_waiting_reqs 13\nsglang_queues_waiting 1\nsglang_disagg_decode_transfer_queue_reqs 6
        sglang_disagg_decode_prealloc_queue_reqs 2\nsglang_disagg_decode_retracted_queue_reqs 4";
    assert_eq!(read(page, None).unwrap().1[0], 7.0);
}

#[test]
fn vllms_offloading_connector_tells_its_size() {
    let page =
        "vllm:num_requests_waiting 0\nvllm:kv_offload_config_info{cpu_kv_cache_size_tokens=\"9000\"} 1";
    let (_, load, _) = read_with(page, &Hints::default(), &mut LoraHistory::default()).unwrap();
    assert_eq!(load.offload_tokens, 9000);
}
