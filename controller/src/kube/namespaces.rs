//! Follows each namespace by itself, as RBAC may require, and joins their pools.

use std::sync::Arc;

use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::index::{Index, MISSING_TO_BELIEVE};
use super::{Cluster, Options, client};
use crate::Controller;
use crate::model::{Sink, Specs};

pub struct Namespaces(Vec<Arc<Cluster>>);

impl Namespaces {
    pub async fn new(controller: Arc<Controller>, options: Options) -> anyhow::Result<Self> {
        let (client, options) = (client().await?, Arc::new(options));
        let flags = options.services.iter().map(|flag| flag.clone().within(&options.namespaces));
        let flags = flags.collect::<anyhow::Result<Vec<_>>>()?;
        let follower = |namespace: Option<&String>| {
            let own =
                flags.iter().filter(|((place, _), _)| namespace.is_none_or(|namespace| namespace == place));
            Arc::new(Cluster {
                controller: controller.clone(),
                client: client.clone(),
                options: options.clone(),
                namespace: namespace.cloned(),
                index: Mutex::new(Index { service_flags: own.cloned().collect(), ..Index::default() }),
                pools_changed: Notify::new(),
                endpoints_changed: Notify::new(),
            })
        };
        if options.namespaces.is_empty() {
            return Ok(Self(vec![follower(None)]));
        }
        Ok(Self(options.namespaces.iter().map(Some).map(follower).collect()))
    }

    pub async fn follow(self, sink: Sink) -> anyhow::Result<()> {
        if let [only] = &self.0[..] {
            return only.clone().follow(sink).await;
        }
        let (sender, mut parts) = watch::channel(vec![None::<Specs>; self.0.len()]);
        let followers = self.0.into_iter().enumerate().map(|(place, cluster)| {
            let sender = sender.clone();
            cluster.follow(Box::new(move |specs| sender.send_modify(|parts| parts[place] = Some(specs))))
        });
        let join = async {
            parts.changed().await?;
            // A namespace that has been deleted, and our Role with it, must not hold up the others for ever.
            let are_all_in =
                async { parts.wait_for(|parts| parts.iter().all(Option::is_some)).await.map(drop) };
            let _ = timeout(MISSING_TO_BELIEVE, are_all_in).await;
            loop {
                sink(joined(&parts.borrow_and_update()));
                parts.changed().await?;
            }
        };
        tokio::select! {
            ended = try_join_all(followers) => ended.map(drop),
            ended = join => ended,
        }
    }
}

fn joined(parts: &[Option<Specs>]) -> Specs {
    let mut all = Specs::default();
    for part in parts.iter().flatten() {
        all.pools.extend(part.pools.iter().cloned());
        all.unlisted.extend(&part.unlisted);
    }
    all.unlisted.sort();
    all.unlisted.dedup();
    all
}
