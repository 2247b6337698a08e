//! Chooses which of the sockets that share a port get its new connections.
//!
//! Left alone, Linux would give some to an Envoy that cannot route yet, and would reset those that wait at a socket when
//! that closes. It numbers the sockets in the order in which they began to listen, and lets any of them attach a program
//! that picks a number. If there is no such socket, it picks by a hash.

use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, timeout_at};

/// Time for the handshakes that have begun to finish where they are.
const HANDSHAKES: Duration = Duration::from_millis(250);

/// New connections to `address` go to the sockets with these numbers from now on. Ours joins them only for a moment.
pub async fn steer(address: SocketAddr, numbers: Range<u32>) -> io::Result<()> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(true)?;
    socket.bind(address)?;
    let listener = socket.listen(128)?;
    attach(&listener, numbers)?;
    // A connection can reach our socket in the instant before the program is in place.
    let (mut strays, deadline) = (Vec::new(), Instant::now() + HANDSHAKES);
    while let Ok(Ok((stray, _))) = timeout_at(deadline, listener.accept()).await {
        strays.push(stray);
    }
    drop(listener);
    for stray in strays {
        tokio::spawn(pass_on(stray));
    }
    Ok(())
}

async fn pass_on(mut client: TcpStream) -> io::Result<()> {
    let mut envoy = TcpStream::connect(client.local_addr()?).await?;
    tokio::io::copy_bidirectional(&mut client, &mut envoy).await.map(drop)
}

#[cfg(target_os = "linux")]
fn attach(listener: &tokio::net::TcpListener, numbers: Range<u32>) -> io::Result<()> {
    use nix::libc::{
        BPF_A, BPF_ABS, BPF_ADD, BPF_ALU, BPF_LD, BPF_MOD, BPF_RET, BPF_W, SKF_AD_OFF, SKF_AD_RANDOM,
        sock_filter, sock_fprog,
    };
    use nix::sys::socket::{setsockopt, sockopt::AttachReusePortCbpf};

    let instruction = |(code, k): (u32, u32)| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let mut program = [
        (BPF_LD | BPF_W | BPF_ABS, (SKF_AD_OFF + SKF_AD_RANDOM) as u32),
        (BPF_ALU | BPF_MOD, numbers.len() as u32),
        (BPF_ALU | BPF_ADD, numbers.start),
        (BPF_RET | BPF_A, 0),
    ]
    .map(instruction);
    let program = sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    Ok(setsockopt(listener, AttachReusePortCbpf, &program)?)
}

#[cfg(not(target_os = "linux"))]
fn attach(_: &tokio::net::TcpListener, _: Range<u32>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
