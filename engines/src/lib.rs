//! What model servers' metrics pages and model lists mean. There is no I/O here: the controller fetches the pages.

mod lora;
mod mapping;
mod models;
mod page;
mod series;
#[cfg(test)]
mod tests;

pub use self::lora::LoraHistory;
pub use self::mapping::{Engine, Engines, EnginesFile, Gauges, Hints};
pub use self::models::{ModelList, describe_pool};
pub use self::page::Page;
