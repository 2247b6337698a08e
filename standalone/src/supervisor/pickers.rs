//! Under `--module ext-proc`: one picker in this process for each Envoy.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use podpick_common::net::bind;
use podpick_extproc::{Controller, Picker};
use podpick_wire::config::PluginConfig;
use tokio::net::TcpListener;

/// `node` is the name of its Envoy, which it stands for in status. Also returns where the picker listens.
pub async fn start(
    node: &str,
    config: &PluginConfig,
    controller: Controller,
) -> anyhow::Result<(Arc<Picker>, SocketAddr)> {
    let listener = bind((Ipv4Addr::LOCALHOST, 0).into(), "--module").await?;
    let picker = Picker::new(node, config.clone());
    let started = (picker.clone(), listener.local_addr()?);
    // A thread of its own, so that reading large bodies never holds up the controller. It ends with the process.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = listener.into_std()?;
    let listener = {
        let _entered = runtime.enter();
        TcpListener::from_std(listener)?
    };
    runtime.spawn(podpick_extproc::serve(picker.clone(), listener, None));
    std::thread::spawn(move || runtime.block_on(controller.link(&picker)));
    Ok(started)
}
