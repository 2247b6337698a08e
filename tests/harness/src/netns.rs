//! Runs a test in a network namespace of its own, where pods can have addresses that are not loopback.

use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::process::Command;

const INSIDE: &str = "PODPICK_TEST_NETNS";
const IPV6_PODS: u16 = 9;

/// An address of this namespace. Pods count from 1.
pub fn ipv4(pod: u16) -> IpAddr {
    [10, 77, (pod >> 8) as u8 + 1, pod as u8].into()
}

pub fn ipv6(pod: u16) -> IpAddr {
    assert!(pod <= IPV6_PODS);
    [0xfd00, 0x77, 0, 0, 0, 0, 0, pod].into()
}

/// Call this as the whole body of a `#[test]`. The test's binary runs again in the namespace, for this test alone.
pub fn isolated(test: impl Future<Output = ()>) {
    if std::env::var_os(INSIDE).is_some() {
        return tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test);
    }
    let name = std::thread::current().name().expect("a test's thread has its name").to_owned();
    let output = ourselves_inside()
        .args([&name, "--exact", "--nocapture", "--include-ignored"])
        .output()
        .expect("this test needs unshare(1) and ip(8)");
    let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    print!("{log}");
    assert!(
        output.status.success() && log.contains("1 passed"),
        "it failed in its network namespace, or could not make one"
    );
}

/// Replaces this process with itself in a namespace, where a program that binds every interface reaches nothing.
pub fn enter() -> std::io::Result<()> {
    if std::env::var_os(INSIDE).is_some() {
        Ok(())
    } else {
        Err(ourselves_inside().args(std::env::args_os().skip(1)).exec())
    }
}

fn ourselves_inside() -> Command {
    let mut script =
        "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up; ip addr add 10.77.0.1/16 dev lo; ".to_owned();
    script.extend((1..=IPV6_PODS).map(|pod| format!("ip addr add {}/128 dev lo nodad; ", ipv6(pod))));
    let mut command = Command::new("unshare");
    command.args(["--user", "--map-root-user", "--net", "sh", "-ec", &(script + r#"exec "$@""#), "sh"]);
    command.arg(std::env::current_exe().unwrap()).env(INSIDE, "1");
    command
}
