//! What envoy.yaml tells its reader. These are also the reasons for the values in the neighbouring files.

use crate::module::Module;
use crate::yaml::Comment;

pub fn heading(module: Module) -> String {
    let first_step = match module {
        Module::Wasm => "podpick render module > podpick.wasm",
        Module::Native => "podpick render module --module native > libpodpick.so",
        Module::ExtProc => "podpick picker --plain          # with the same --config",
    };
    format!(
        "# Envoy {oldest} or later with podpick. Made by `podpick render envoy`.
#
#   {first_step}
#   podpick controller --endpoint HOST:PORT --endpoint HOST:PORT
#   func-e run -c envoy.yaml        # or: envoy -c envoy.yaml
#
# The filter acts on routes to the clusters `podpick` and `podpick/POOL`, and leaves all others alone.
# It marks a body as unbuffered when that passes through unread.
",
        oldest = module.oldest_envoy(),
    )
}

pub const ON_KEYS: &[Comment] = &[
    Comment { on: "max_heap_size_bytes", text: "The last defence against many clients at once." },
    Comment {
        on: "per_connection_buffer_limit_bytes",
        text: "Before Envoy 1.37, this and the HTTP/2 window must be above maxBodyBytes.",
    },
    Comment { on: "podpick.strip", text: "Routes match on these headers before the filter can remove them." },
    Comment { on: "use_remote_address", text: "Keeps clients from setting x-envoy-* retry headers." },
    Comment { on: "request_timeout", text: "For the upload, and any wait in podpick's queue." },
    Comment {
        on: "stream_idle_timeout",
        text: "A response that does not stream is silent until it is complete.",
    },
    Comment { on: "no_pod_answered", text: "Clients get an error in the shape that they know." },
    Comment {
        on: "retry_on",
        text: "The filter adds `reset` where its gate keeps a crashing prompt to two pods.",
    },
    Comment { on: "retriable_headers", text: "The gate marks an attempt that it has given up." },
    Comment {
        on: "upstream_http_filters",
        text: "The gate holds a pod's headers until the first token. It must have the same module as the filter.",
    },
    Comment {
        on: "podpick.server_keys",
        text: "The controller sends each server's key along with its address.",
    },
    Comment { on: "tcp_keepalive", text: "Ends the streams of a host that has vanished." },
    Comment { on: "num_retries", text: "Each retry takes the next pod of the list." },
    Comment {
        on: "host_selection_retry_max_attempts",
        text: "Past the end of the list (spareAttempts), Envoy takes pods that it has not tried.",
    },
    Comment { on: "allow_on_headers_stop_iteration", text: "Without this, every request with a body hangs." },
    Comment {
        on: "FAIL_RELOAD",
        text: "A worker answers 503 from a trap until its restart, hence the short backoff.",
    },
    Comment { on: "vm_id", text: "Workers share state under this id." },
    Comment {
        on: "ORIGINAL_DST",
        text: "Envoy dials whatever address the header has, so the filter must never be bypassed.",
    },
    Comment {
        on: "max_retries",
        text: "When a pod dies, all of its requests retry at once. By default only three could.",
    },
    Comment { on: "idle_timeout", text: "vLLM and SGLang close idle connections after 5s." },
    Comment {
        on: "podpick.token",
        text: "The token comes from Envoy's environment, so that no configuration holds it.",
    },
];
