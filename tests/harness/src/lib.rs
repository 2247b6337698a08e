//! Starts podpick, Envoy and simulated pods on loopback, for the tests, the demo and the benchmarks.
//!
//! Everything started here stops when its handle is dropped. A step that fails panics with its cause.

pub mod browser;
pub mod cable;
pub mod client;
pub mod empty_ext_proc;
pub mod envoy;
pub mod kube;
pub mod netns;
pub mod podpick;
pub mod process;
pub mod raw;
pub mod situations;
pub mod traffic;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use podpick_sim::{Options, Pod};
use tokio::net::TcpSocket;

/// Long enough for a loaded CI machine. No test passes by waiting this out.
pub const PATIENCE: Duration = Duration::from_secs(40);

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// A program that `make tools` installs.
pub fn tool(name: &str) -> PathBuf {
    let path = repository().join(".tools/bin").join(name);
    assert!(path.exists(), "{} is missing: run `make tools`", path.display());
    path
}

/// The path in an environment variable that an opt-in test cannot do without.
pub fn given(variable: &str) -> PathBuf {
    let path = std::env::var_os(variable).filter(|path| !path.is_empty());
    path.unwrap_or_else(|| panic!("this test needs {variable}: see docs/testing.md")).into()
}

/// What `helm` prints, run at the top of the repository.
pub fn helm(args: &[&str]) -> podpick::Finished {
    std::process::Command::new(tool("helm")).current_dir(repository()).args(args).output().unwrap().into()
}

/// A free loopback address. Its port is below those that the kernel hands out, so it stays free.
pub fn free_address() -> SocketAddr {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let candidate = || {
        let port = 10_000
            + (std::process::id().wrapping_mul(1009) % 20_000 + NEXT.fetch_add(1, Ordering::Relaxed))
                % 20_000;
        // It does not listen, since a child that another test is starting may hold a copy of it for a moment.
        let (socket, address) = (TcpSocket::new_v4().ok()?, (Ipv4Addr::LOCALHOST, port as u16).into());
        socket.set_reuseaddr(true).and_then(|()| socket.bind(address)).ok().map(|()| address)
    };
    std::iter::repeat_with(candidate).take(20_000).flatten().next().expect("no free port")
}

pub fn pods(count: usize) -> Vec<Pod> {
    pods_with(count, Options::default())
}

pub fn pods_with(count: usize, options: Options) -> Vec<Pod> {
    (0..count).map(|_| Pod::start(Options { listen: free_address(), ..options.clone() }).unwrap()).collect()
}

/// Polls until `check` gives `Ok`. Panics with its last error if it never does.
pub async fn eventually<T>(mut check: impl AsyncFnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match check().await {
            Ok(value) => return value,
            Err(error) => assert!(start.elapsed() < PATIENCE, "gave up waiting: {error}"),
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Replaces a file in one step, as a deployment tool would.
pub fn replace_file(path: &Path, content: impl AsRef<[u8]>) {
    let draft = path.with_extension("draft");
    std::fs::write(&draft, content).and_then(|()| std::fs::rename(&draft, path)).unwrap();
}
