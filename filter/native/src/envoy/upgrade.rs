//! The last state, left where another copy of the module finds it. Two copies share no statics, and without this
//! an upgraded one would refuse requests until the controller had answered it.

use std::cell::RefCell;

use super::abi::{self, ConfigHandle, Text};

const KEY: &str = "podpick.state.v1";

thread_local! {
    /// What Envoy's registry points to, if this copy wrote last.
    static LEFT: RefCell<Option<(Box<Text<'static>>, Vec<u8>)>> = const { RefCell::new(None) };
}

/// Both run on the main thread only.
impl ConfigHandle<'_> {
    pub fn leave_state(self, bytes: Vec<u8>) {
        // SAFETY: the bytes stay in `LEFT` for as long as the text does, and the module is never unloaded.
        let text = Box::new(Text::from(unsafe { &*std::ptr::from_ref(bytes.as_slice()) }));
        LEFT.with_borrow_mut(|left| {
            // SAFETY: it lasts until the next call, which replaces it in the registry before anyone can look.
            unsafe { abi::register_shared_data(KEY.into(), &*left.insert((text, bytes)).0) };
        });
    }

    pub fn find_state(self) -> Option<Vec<u8>> {
        let mut text = std::ptr::null();
        abi::get_shared_data(KEY.into(), &mut text);
        // SAFETY: it is null, or some copy's `leave_state` wrote it on this thread.
        unsafe { text.as_ref() }.map(|text| text.bytes().to_vec())
    }
}
