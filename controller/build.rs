//! Builds the wasm module for the binary to embed, so that `cargo install` gives the whole product.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "wasm32-unknown-unknown";

fn main() -> Result<(), String> {
    for input in ["../filter", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    if !target_is_installed() {
        println!(
            "cargo::error=podpick embeds a wasm module. Run `rustup target add {TARGET}`, then build again."
        );
        return Ok(());
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let target_dir =
        env::var_os("PODPICK_MODULE_TARGET_DIR").map_or_else(|| out.join("module"), PathBuf::from);
    let status = Command::new(env::var_os("CARGO").ok_or("CARGO is not set")?)
        .args(["build", "--locked", "--package=podpick-wasm", "--profile=module", "--target", TARGET])
        .arg("--target-dir")
        .arg(&target_dir)
        // The outer build's flags are for another target, and its wrapper may be clippy.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+simd128")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_BUILD_BUILD_DIR")
        .status()
        .map_err(|error| format!("cannot run cargo: {error}"))?;
    if !status.success() {
        return Err("the wasm module did not build".to_owned());
    }
    let module = target_dir.join(TARGET).join("module/podpick_wasm.wasm");
    fs::copy(&module, out.join("podpick.wasm")).map_err(|error| format!("{}: {error}", module.display()))?;
    Ok(())
}

fn target_is_installed() -> bool {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let answer = Command::new(rustc).args(["--print", "target-libdir", "--target", TARGET]).output();
    answer.is_ok_and(|answer| Path::new(String::from_utf8_lossy(&answer.stdout).trim()).is_dir())
}
