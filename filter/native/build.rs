fn main() {
    match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        // Envoy's functions exist only once it has loaded the module.
        Ok("macos") => println!("cargo::rustc-link-arg-cdylib=-Wl,-undefined,dynamic_lookup"),
        // A config can be destroyed on our own thread, which then still has code to run. And Envoy keeps a pointer to
        // the last state.
        _ => println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete"),
    }
}
