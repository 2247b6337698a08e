//! A port that a server can get late or give up early, as when one podpick takes over from another.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::net;

#[derive(Clone)]
pub struct Port {
    wanted: SocketAddr,
    /// The flag that chooses it, for errors.
    flag: &'static str,
    listener: watch::Sender<Option<Arc<TcpListener>>>,
}

impl Port {
    pub fn closed(wanted: SocketAddr, flag: &'static str) -> Self {
        Self { wanted, flag, listener: watch::Sender::new(None) }
    }

    /// While it is open, this has its real number in place of 0.
    pub fn address(&self) -> SocketAddr {
        self.listener.borrow().as_ref().and_then(|listener| listener.local_addr().ok()).unwrap_or(self.wanted)
    }

    pub fn is_open(&self) -> bool {
        self.listener.borrow().is_some()
    }

    pub async fn open(&self) -> anyhow::Result<()> {
        let listener = net::bind(self.wanted, self.flag).await?;
        self.listener.send_replace(Some(Arc::new(listener)));
        Ok(())
    }

    /// Returns once another process can have the address.
    pub async fn close(&self) {
        let Some(mut listener) = self.listener.send_replace(None) else { return };
        while let Err(shared) = Arc::try_unwrap(listener) {
            listener = shared;
            tokio::task::yield_now().await;
        }
    }

    pub async fn until_closed(&self) {
        let _ = self.listener.subscribe().wait_for(Option::is_none).await;
    }

    /// It waits for as long as the port is closed.
    pub async fn accept(&self) -> (TcpStream, SocketAddr) {
        let mut changes = self.listener.subscribe();
        loop {
            let listener = changes.borrow_and_update().clone();
            let Some(listener) = listener else {
                let _ = changes.changed().await;
                continue;
            };
            tokio::select! {
                accepted = net::accept(&listener) => return accepted,
                _ = changes.changed() => {}
            }
        }
    }
}
