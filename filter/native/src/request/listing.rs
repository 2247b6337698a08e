//! How a gate finds its request.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::rc::Weak;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Request;
use crate::envoy::HttpStream;

thread_local! {
    /// The requests that await a gate, by their place in memory, which no request of another copy of the module shares.
    /// A destructor would have to outlast the module.
    static REQUESTS: ManuallyDrop<RefCell<FxHashMap<usize, Weak<RefCell<Request>>>>> =
        const { ManuallyDrop::new(RefCell::new(FxHashMap::with_hasher(FxBuildHasher))) };
}

/// Lets gates find a request for as long as it lives.
pub struct Listing(usize);

impl Listing {
    pub fn new(request: Weak<RefCell<Request>>, stream: &mut HttpStream) -> Self {
        let key = request.as_ptr().addr();
        REQUESTS.with(|requests| requests.borrow_mut().insert(key, request));
        stream.set_request_key(key);
        Self(key)
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        REQUESTS.with(|requests| requests.borrow_mut().remove(&self.0));
    }
}

pub fn find(stream: &HttpStream) -> Option<Weak<RefCell<Request>>> {
    let key = stream.request_key()?;
    REQUESTS.with(|requests| requests.borrow().get(&key).cloned())
}
