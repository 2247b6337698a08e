//! One file for each command, apart from `run` and `render`, which have folders of their own.

pub mod check;
pub mod controller;
pub mod doctor;
pub mod explain;
pub mod import;
pub mod picker;
pub mod resync;
pub mod send;
pub mod status;
pub mod wait;
