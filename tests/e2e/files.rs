//! `podpick check`.

use crate::*;

const POOLS: &str = "pools:
  - name: llama
    endpoints:
      - 127.0.0.1:8001
      - {address: \"127.0.0.1:8002\", name: pod-b, labels: {llm-d.ai/role: prefill}}
    objectives: {chat: 10, batch: -1}
    rewrites:
      - matches: [{model: {value: llama}}]
        targets: [{modelRewrite: llama-3-8b, weight: 3}]
";
const CONFIG: &str = "{\n  \"maxEndpoints\": 2,\n  \"saturation\": {\"kvUsage\": 0.5}\n}\n";

fn check(content: impl ToString) -> podpick_harness::podpick::Finished {
    podpick().file("f", content).output(["check", "--print", "f"])
}

#[test]
fn files_as_people_save_them_read_as_clean_ones_do() {
    for clean in [POOLS, CONFIG] {
        let expected = check(clean).ok();
        for saved in [
            format!("\u{feff}{clean}"),
            clean.replace('\n', "\r\n"),
            format!("# why\n{}", clean.replace('\n', "  # note\n")),
            clean
                .replace(": 2,", ": \"2\",")
                .replace("0.5", "'0.5'")
                .replace(": 10", ": \"10\"")
                .replace(": 3}", ": '3'}"),
            clean.replace("- 127.0.0.1:8001", "- http://127.0.0.1:8001/\n      - 127.0.0.1:8001"),
        ] {
            assert_eq!(check(&saved).ok(), expected, "{saved}");
        }
    }
}

#[test]
fn check_points_at_the_line_and_suggests_the_key() {
    for (content, expected) in [
        (POOLS.replace("modelRewrite", "modelRewrte"), ["f: line 9", "unknown field `modelRewrte`"]),
        (POOLS.replace("pools:", "pool:"), ["f: line 1", "unknown field `pool`"]),
        (POOLS.replace("weight: 3", "weight: 0"), ["f: line 9", "from 1 to 1000000"]),
        (CONFIG.replace("kvUsage", "kvusage"), ["f: line 3", "unknown field `kvusage`"]),
        (CONFIG.replace("0.5", "80"), ["f: line 3", "from 0 to 1"]),
        ("engines:\n- {name: a, waiting: ['a b']}".into(), ["f: line 2", "is not of the form"]),
    ] {
        let error = check(content).error();
        assert!(expected.iter().all(|words| error.contains(words)), "{error}");
    }
}
