//! Under `--module ext-proc`: one picker in this process for each Envoy.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use podpick_common::net::bind;
use podpick_extproc::{Controller, Picker};
use podpick_wire::config::PluginConfig;
use tokio::net::TcpListener;

#[derive(Default)]
pub struct Pickers {
    running: Vec<(Arc<Picker>, SocketAddr)>,
}

impl Pickers {
    /// `node` is the name of its Envoy, which it stands for in status.
    pub async fn add(
        &mut self,
        node: &str,
        config: &PluginConfig,
        controller: Controller,
    ) -> anyhow::Result<()> {
        let listener = bind((Ipv4Addr::LOCALHOST, 0).into(), "--module").await?;
        let picker = Picker::new(node, config.clone());
        self.running.push((picker.clone(), listener.local_addr()?));
        // A thread of its own, so that reading large bodies never holds up the controller. It ends with the process.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = listener.into_std()?;
        let listener = {
            let _entered = runtime.enter();
            TcpListener::from_std(listener)?
        };
        runtime.spawn(podpick_extproc::serve(picker.clone(), listener, None));
        std::thread::spawn(move || runtime.block_on(controller.link(&picker)));
        Ok(())
    }

    pub fn address(&self, envoy: usize) -> Option<SocketAddr> {
        self.running.get(envoy).map(|&(_, address)| address)
    }

    pub fn set_config(&self, config: &PluginConfig) {
        for (picker, _) in &self.running {
            picker.set_config(config.clone());
        }
    }
}
