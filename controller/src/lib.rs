//! podpick's controller. It watches pools, scrapes their pods, and pushes both to gateways. It is off the request path.
//!
//! Each part is a task that shares one [`Controller`]:
//!
//! ```text
//! kube, or a file --specs--> publish --offer--> stream <--> gateways
//!                             |   ^
//!                      probes v   | loads, models
//!                             scrape
//! ```

pub mod diagnostics;
pub mod kube;
pub mod leader;
pub mod model;
mod owners;
pub mod publish;
pub mod quota;
pub mod scrape;
pub mod stream;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use self::diagnostics::Diagnostics;
use self::leader::Leadership;
use self::model::Specs;
use self::publish::{Offer, Published};
use self::scrape::Scraper;
use self::stream::{Gateways, Relays};
use podpick_common::access::Access;

pub struct Controller {
    pub access: Access,
    pub scraper: Arc<Scraper>,
    pub diagnostics: Diagnostics,
    pub leadership: Leadership,
    pub gateways: Mutex<Gateways>,
    pub relays: Relays,
    /// What the source has said last, and the last that the publisher is done with.
    specs: watch::Sender<Option<Arc<Specs>>>,
    handled_specs: Mutex<Option<Arc<Specs>>>,
    /// The newest state.
    published: watch::Sender<Option<Arc<Published>>>,
    /// What gateways are to have now. Its state may be the one before.
    offer: watch::Sender<Option<Offer>>,
}

impl Controller {
    pub fn new(access: Access, scraper: Scraper) -> Arc<Self> {
        Arc::new(Self {
            access,
            scraper: Arc::new(scraper),
            diagnostics: Diagnostics::default(),
            leadership: Leadership::default(),
            gateways: Mutex::default(),
            relays: Relays::default(),
            specs: watch::Sender::default(),
            handled_specs: Mutex::default(),
            published: watch::Sender::default(),
            offer: watch::Sender::default(),
        })
    }

    pub fn set_specs(&self, specs: Specs) {
        self.specs.send_replace(Some(Arc::new(specs)));
    }

    /// Whether the state is older than what the source has said.
    pub fn has_unhandled_specs(&self) -> bool {
        self.specs.borrow().as_ref().map(Arc::as_ptr) != self.handled_specs.lock().as_ref().map(Arc::as_ptr)
    }

    /// `None` until the source has its first complete picture.
    pub fn state(&self) -> Option<Arc<Published>> {
        self.published.borrow().clone()
    }

    /// A slow reader gets the newest state, and never a backlog.
    pub fn states(&self) -> watch::Receiver<Option<Arc<Published>>> {
        self.published.subscribe()
    }
}
