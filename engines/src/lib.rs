//! What model servers' metrics pages mean. There is no I/O here: the controller fetches the pages.

mod lora;
mod mapping;
mod page;
mod series;

pub use self::lora::LoraHistory;
pub use self::mapping::{Engine, Engines, EnginesFile, Gauges, Hints};
pub use self::page::Page;
