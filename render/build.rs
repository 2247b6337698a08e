//! Builds the filter's modules for the binary to embed, so that `cargo install` gives the whole product.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const WASM: &str = "wasm32-unknown-unknown";

fn main() -> Result<(), String> {
    for input in [
        "../filter/core",
        "../filter/native",
        "../filter/wasm",
        "../filter/wire",
        "../Cargo.toml",
        "../Cargo.lock",
    ] {
        println!("cargo::rerun-if-changed={input}");
    }
    if !target_is_installed() {
        println!(
            "cargo::error=podpick embeds a wasm module. Run `rustup target add {WASM}`, then build again."
        );
        return Ok(());
    }
    let out = PathBuf::from(variable("OUT_DIR")?);
    embed(&out, "wasm", WASM, "-Ctarget-feature=+simd128", "podpick_wasm.wasm")?;
    let target = variable("TARGET")?;
    if target.contains("musl") {
        // A static toolchain makes no shared library.
        return fs::write(out.join("native"), []).map_err(|error| error.to_string());
    }
    let file = if target.contains("apple") { "libpodpick_native.dylib" } else { "libpodpick_native.so" };
    embed(&out, "native", &target, "", file)
}

fn embed(out: &Path, build: &str, target: &str, flags: &str, file: &str) -> Result<(), String> {
    let target_dir =
        env::var_os("PODPICK_MODULE_TARGET_DIR").map_or_else(|| out.join("module"), PathBuf::from);
    let status = Command::new(variable("CARGO")?)
        .args([
            "build",
            "--locked",
            &format!("--package=podpick-{build}"),
            "--profile=module",
            "--target",
            target,
        ])
        .arg("--target-dir")
        .arg(&target_dir)
        // The outer build's flags may be for another target, and its wrapper may be clippy.
        .env("CARGO_ENCODED_RUSTFLAGS", flags)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_BUILD_BUILD_DIR")
        .status()
        .map_err(|error| format!("cannot run cargo: {error}"))?;
    if !status.success() {
        return Err(format!("the {build} module did not build"));
    }
    let module = target_dir.join(target).join("module").join(file);
    fs::copy(&module, out.join(build)).map(drop).map_err(|error| format!("{}: {error}", module.display()))
}

fn variable(name: &str) -> Result<String, String> {
    env::var(name).map_err(|error| format!("{name}: {error}"))
}

fn target_is_installed() -> bool {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let answer = Command::new(rustc).args(["--print", "target-libdir", "--target", WASM]).output();
    answer.is_ok_and(|answer| Path::new(String::from_utf8_lossy(&answer.stdout).trim()).is_dir())
}
