//! HTTP/1 by hand, for what a well-behaved client or server would not do.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::{PATIENCE, free_address};

/// A flood ends after this many bytes.
const FLOOD_BYTES: usize = 256 << 20;

/// Opens a connection and sends `text` on it.
pub async fn begin(address: SocketAddr, text: &str) -> TcpStream {
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.write_all(text.as_bytes()).await.unwrap();
    socket
}

/// Reads up to the end of the next headers, or of the connection.
pub async fn read_head(socket: &mut TcpStream) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let Ok(byte) = tokio::time::timeout(PATIENCE, socket.read_u8()).await.expect("no headers came")
        else {
            break;
        };
        head.push(byte);
    }
    String::from_utf8_lossy(&head).into_owned()
}

/// A pod that takes WebSocket upgrades, and answers a download of the video `flood` with far more than anyone will read.
pub struct RawPod {
    pub address: SocketAddr,
    flooded: Arc<AtomicUsize>,
    _server: JoinSet<()>,
}

impl RawPod {
    pub async fn start() -> Self {
        let (address, flooded) = (free_address(), Arc::new(AtomicUsize::new(0)));
        let (listener, counter) = (TcpListener::bind(address).await.unwrap(), flooded.clone());
        let mut server = JoinSet::new();
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                connections.spawn(serve(socket, counter.clone()));
            }
        });
        Self { address, flooded, _server: server }
    }

    /// The bytes of all floods that Envoy has taken so far.
    pub fn flooded(&self) -> usize {
        self.flooded.load(Relaxed)
    }
}

/// After an upgrade it sends the request's first line, and then echoes.
async fn serve(mut socket: TcpStream, flooded: Arc<AtomicUsize>) -> std::io::Result<()> {
    let head = read_head(&mut socket).await;
    if head.contains("upgrade: websocket") {
        socket
            .write_all(
                b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n",
            )
            .await?;
        socket.write_all(format!("{}\r\n\r\n", head.lines().next().unwrap_or_default()).as_bytes()).await?;
        let (mut reader, mut writer) = socket.split();
        tokio::io::copy(&mut reader, &mut writer).await?;
    } else if head.starts_with("GET /v1/videos/flood/content") {
        socket
            .write_all(format!("HTTP/1.1 200 OK\r\ncontent-length: {FLOOD_BYTES}\r\n\r\n").as_bytes())
            .await?;
        let block = vec![b'x'; 64 << 10];
        for _ in 0..FLOOD_BYTES / block.len() {
            socket.write_all(&block).await?;
            flooded.fetch_add(block.len(), Relaxed);
        }
    } else {
        socket.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 0\r\n\r\n").await?;
    }
    Ok(())
}
