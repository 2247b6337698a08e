//! What Envoy offers outside a request: its log, wake-ups, a stream and stats.

use super::abi::{self, ConfigHandle, FilterHandle, Scheduler, Text};

pub struct Log;

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let level = match record.level() {
            log::Level::Error => 4,
            log::Level::Warn => 3,
            _ => 2,
        };
        abi::log(level, (&record.args().to_string()).into());
    }

    fn flush(&self) {}
}

/// Has Envoy call the `scheduled` hook of a request or a config, later and on its own thread.
pub struct Waker {
    scheduler: Scheduler,
    commit: unsafe extern "C" fn(Scheduler, u64),
    delete: unsafe extern "C" fn(Scheduler),
}

// SAFETY: schedulers exist to be used from other threads. They hold their target weakly, and may outlive it.
unsafe impl Send for Waker {}
// SAFETY: as above.
unsafe impl Sync for Waker {}

impl Waker {
    pub fn of_request(request: FilterHandle) -> Self {
        Self {
            scheduler: abi::http_filter_scheduler_new(request),
            commit: abi::http_filter_scheduler_commit,
            delete: abi::http_filter_scheduler_delete,
        }
    }

    pub fn of_config(config: ConfigHandle) -> Self {
        Self {
            scheduler: abi::http_filter_config_scheduler_new(config),
            commit: abi::http_filter_config_scheduler_commit,
            delete: abi::http_filter_config_scheduler_delete,
        }
    }

    /// It holds its target for a moment, so a target that Envoy has just let go is destroyed within this call.
    pub fn wake(&self) {
        // SAFETY: the scheduler is of the function's kind, and is deleted only on drop.
        unsafe { (self.commit)(self.scheduler, 0) }
    }
}

impl Drop for Waker {
    fn drop(&mut self) {
        // SAFETY: as in `wake`, and this is its last use.
        unsafe { (self.delete)(self.scheduler) }
    }
}

#[derive(Clone, Copy)]
pub enum Metric {
    Counter(usize),
    Gauge(usize),
}

impl ConfigHandle<'_> {
    /// Envoy is only checking its configuration.
    pub fn is_validating(self) -> bool {
        abi::is_validation_mode()
    }

    /// This and the next two can call the stream's hooks before they return.
    pub fn open_stream(self, cluster: &str, headers: &[[&str; 2]]) -> Option<u64> {
        let headers: Vec<_> = headers.iter().map(|header| header.map(Text::from)).collect();
        let (mut id, body, no_timeout) = (0, Text::default(), 0);
        // SAFETY: the pointer and the length are one vector's. Config hooks share the config, and so may nest.
        let outcome = unsafe {
            abi::http_filter_config_start_http_stream(
                self,
                &mut id,
                cluster.into(),
                headers.as_ptr(),
                headers.len(),
                body,
                false,
                no_timeout,
            )
        };
        (outcome == 0).then_some(id)
    }

    pub fn send_on_stream(self, id: u64, bytes: &[u8]) {
        abi::http_filter_config_stream_send_data(self, id, bytes.into(), false);
    }

    pub fn reset_stream(self, id: u64) {
        abi::http_filter_config_reset_http_stream(self, id);
    }

    /// Metrics can be defined only while the config is being made.
    pub fn define_counter<const N: usize>(self, name: &str, labels: [&str; N]) -> Metric {
        let mut id = 0;
        // SAFETY: the array has N labels.
        unsafe {
            abi::http_filter_config_define_counter(
                self,
                name.into(),
                labels.map(Text::from).as_ptr(),
                N,
                &mut id,
            )
        };
        Metric::Counter(id)
    }

    pub fn define_gauge(self, name: &str) -> Metric {
        let mut id = 0;
        // SAFETY: there are no labels to read.
        unsafe { abi::http_filter_config_define_gauge(self, name.into(), std::ptr::null(), 0, &mut id) };
        Metric::Gauge(id)
    }

    /// Adds to a counter, or sets a gauge.
    pub fn record<const N: usize>(self, metric: Metric, labels: [&str; N], value: u64) {
        let labels = labels.map(Text::from);
        // SAFETY: the array has N labels. Envoy checks the id, and that N is the number it was defined with.
        unsafe {
            match metric {
                Metric::Counter(id) => {
                    abi::http_filter_config_increment_counter(self, id, labels.as_ptr(), N, value)
                }
                Metric::Gauge(id) => abi::http_filter_config_set_gauge(self, id, labels.as_ptr(), N, value),
            }
        };
    }
}
