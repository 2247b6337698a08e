//! One file for each command, apart from `render`, which has a folder of its own.

pub mod check;
pub mod compare;
pub mod controller;
pub mod doctor;
pub mod explain;
pub mod import;
pub mod key;
pub mod picker;
pub mod requests;
pub mod restart;
pub mod resync;
pub mod run;
pub mod send;
pub mod status;
pub mod wait;
