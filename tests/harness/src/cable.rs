//! A TCP proxy whose connections can go silent without a reset, as when a machine or a NAT entry is lost.

use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::free_address;

pub struct Cable {
    pub address: SocketAddr,
    is_cut: watch::Sender<bool>,
    _server: JoinSet<()>,
}

impl Cable {
    pub async fn to(target: SocketAddr) -> Self {
        Self::between(free_address(), target).await
    }

    pub async fn between(address: SocketAddr, target: SocketAddr) -> Self {
        let is_cut = watch::Sender::new(false);
        let (listener, state) = (TcpListener::bind(address).await.unwrap(), is_cut.clone());
        let mut server = JoinSet::new();
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                connections.spawn(carry(socket, target, state.subscribe()));
            }
        });
        Self { address, is_cut, _server: server }
    }

    /// Silences the open connections for good, and new ones until [`Self::mend`].
    pub fn cut(&self) {
        self.is_cut.send_replace(true);
    }

    pub fn mend(&self) {
        self.is_cut.send_if_modified(|is_cut| {
            *is_cut = false;
            false
        });
    }
}

async fn carry(mut client: TcpStream, target: SocketAddr, mut is_cut: watch::Receiver<bool>) {
    let Ok(mut server) = TcpStream::connect(target).await else { return };
    if !*is_cut.borrow_and_update() {
        tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut client, &mut server) => return,
            _ = is_cut.changed() => {}
        }
    }
    std::future::pending().await
}
