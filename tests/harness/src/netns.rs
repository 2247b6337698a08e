//! Runs a test in a network namespace of its own, where pods can have addresses that are not loopback.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::eventually;
use crate::process::Process;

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
    command.args([
        "--user",
        "--map-root-user",
        "--net",
        "--mount",
        "sh",
        "-ec",
        &(script + r#"exec "$@""#),
        "sh",
    ]);
    command.arg(std::env::current_exe().unwrap()).env(INSIDE, "1");
    command
}

/// Within [`isolated`]: makes these the only names that resolve, for this test and all that it starts.
pub fn set_hosts(hosts: &[(IpAddr, &str)]) {
    assert!(std::env::var_os(INSIDE).is_some(), "this would change the machine's own file");
    let file = tempfile::NamedTempFile::new().unwrap();
    let lines: String = hosts.iter().map(|(ip, name)| format!("{ip} {name}\n")).collect();
    std::fs::write(&file, format!("127.0.0.1 localhost\n{lines}")).unwrap();
    assert!(
        Command::new("mount").arg("--bind").arg(file.path()).arg("/etc/hosts").status().unwrap().success()
    );
}

/// Within [`isolated`]: a further namespace with ports of its own, as a pod has. It reaches only the test's addresses.
pub struct Sandbox {
    pub ip: IpAddr,
    holder: Process,
}

impl Sandbox {
    pub async fn start(number: u8) -> Self {
        assert!(std::env::var_os(INSIDE).is_some(), "this would change the machine's own network");
        let holder = Process::start(Command::new("unshare").args(["--net", "sleep", "3600"]));
        let pid = holder.pid();
        let namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).ok();
        let has_left = || namespace(&pid.to_string()) != namespace("self");
        eventually(async || has_left().then_some(()).ok_or("it has no namespace yet".into())).await;
        let script = format!(
            "PATH=$PATH:/usr/sbin:/sbin; inside='nsenter --target {pid} --net'
            ip link add sandbox{number} up type veth peer name eth0 netns {pid}
            ip addr add 10.78.{number}.1/30 dev sandbox{number}
            $inside ip link set lo up
            $inside ip link set eth0 up
            $inside ip addr add 10.78.{number}.2/30 dev eth0
            $inside ip route add 10.77.0.0/16 via 10.78.{number}.1"
        );
        assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success());
        Self { ip: [10, 78, number, 2].into(), holder }
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.holder.pid().to_string(), "--net"]).arg(program);
        command
    }
}
