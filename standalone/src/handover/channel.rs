//! What an old podpick and a new one say to each other. They may be of different releases.
//!
//! The old one sends a greeting, with its length before it. The new one sends a byte once it wants the ports, and the old one
//! hangs up once it has closed them.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use podpick_wire::stream::Relayed;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

/// A podpick answers at once, unless it is frozen or is handing over to another.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Message)]
pub struct Greeting {
    #[prost(uint32, tag = "1")]
    pub pid: u32,
    #[prost(bool, tag = "2")]
    pub is_stopping: bool,
    #[prost(string, repeated, tag = "3")]
    pub listeners: Vec<String>,
    #[prost(uint32, tag = "4")]
    pub workers: u32,
    /// Its latest requests, from which the new gateways learn what each server has cached.
    #[prost(message, repeated, tag = "5")]
    pub history: Vec<Relayed>,
    /// That of its `--grpc`.
    #[prost(uint32, optional, tag = "6")]
    pub grpc_port: Option<u32>,
    #[prost(bool, tag = "7")]
    pub has_client_keys: bool,
}

/// One of Linux's abstract names. Like the port that it is named after, it belongs to a network namespace and leaves no file.
fn name(admin: SocketAddr) -> String {
    format!("\0podpick/{admin}")
}

/// Anyone can use an abstract name, but only one user's sockets can share a port.
fn is_same_user(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw())
}

pub struct Predecessor {
    stream: UnixStream,
    pub greeting: Greeting,
}

impl Predecessor {
    /// The podpick of our own user that has this admin address, if there is one.
    pub async fn find(admin: SocketAddr) -> anyhow::Result<Option<Self>> {
        let Some(mut stream) = UnixStream::connect(name(admin)).await.ok().filter(is_same_user) else {
            return Ok(None);
        };
        let read = async {
            let mut bytes = vec![0; stream.read_u32().await? as usize];
            stream.read_exact(&mut bytes).await.map(|_| bytes)
        };
        let bytes = timeout(GREETING_TIMEOUT, read).await;
        // One that hangs up has just stopped.
        let Ok(bytes) = bytes.with_context(|| format!("the podpick at {admin} does not answer"))? else {
            return Ok(None);
        };
        Ok(Some(Self { stream, greeting: Greeting::decode(bytes.as_slice())? }))
    }

    pub fn has_port(&self, port: u16) -> bool {
        self.listeners().any(|own| own.port() == port)
    }

    /// How many listening sockets it has on this very address.
    pub fn sockets_on(&self, address: SocketAddr) -> u32 {
        if self.listeners().any(|own| own == address) { self.greeting.workers } else { 0 }
    }

    /// Returns once it has closed its ports, or has gone.
    pub async fn relieve(mut self) {
        if self.stream.write_u8(1).await.is_ok() {
            let _ = self.stream.read_u8().await;
        }
    }

    fn listeners(&self) -> impl Iterator<Item = SocketAddr> {
        self.greeting.listeners.iter().filter_map(|address| address.parse().ok())
    }
}

/// Where successors call. It has no listener on a system without abstract names.
pub struct Door(Option<UnixListener>);

pub struct Successor {
    stream: UnixStream,
    pub pid: u32,
}

impl Door {
    pub fn open(admin: SocketAddr) -> Self {
        let listener = UnixListener::bind(name(admin));
        Self(
            listener
                .inspect_err(|error| tracing::info!("no podpick can take over from this one: {error}"))
                .ok(),
        )
    }

    pub async fn accept(&self) -> Successor {
        while let Some(listener) = &self.0 {
            match listener.accept().await {
                Ok((stream, _)) if is_same_user(&stream) => {
                    let pid = stream.peer_cred().ok().and_then(|peer| peer.pid()).unwrap_or(0);
                    return Successor { stream, pid: pid as u32 };
                }
                _ => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
        std::future::pending().await
    }
}

impl Successor {
    /// Returns it once it wants the ports, or `None` if it has gone.
    pub async fn greet_and_wait(mut self, greeting: Greeting) -> Option<Self> {
        let talk = async {
            let bytes = greeting.encode_to_vec();
            self.stream.write_u32(bytes.len() as u32).await?;
            self.stream.write_all(&bytes).await?;
            self.stream.read_u8().await
        };
        talk.await.is_ok().then_some(self)
    }
}
