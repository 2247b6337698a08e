//! What one copy of the module leaves for the next, since two copies share no statics. Without the last state, an
//! upgraded one would refuse requests until the controller had answered it.

use std::cell::RefCell;

use super::abi::{self, ConfigHandle, Text};

const KEY: &str = "podpick.state.v1";
const MAKE_WAY_KEY: &str = "podpick.make-way.v1";

/// Has a copy close its streams, because Envoy may be about to let go of its configs.
pub type MakeWay = extern "C" fn();

thread_local! {
    /// What Envoy's registry points to, if this copy wrote last.
    static LEFT: RefCell<Option<(Box<Text<'static>>, Vec<u8>)>> = const { RefCell::new(None) };
}

/// These run on the main thread only.
impl ConfigHandle<'_> {
    /// Has the copy that made the last config make way, if that was another. The next copy will call `ours`.
    pub fn succeed_other_copy(self, ours: &'static MakeWay) {
        let mut theirs = std::ptr::null();
        abi::get_shared_data(MAKE_WAY_KEY.into(), &mut theirs);
        let theirs = theirs.cast::<MakeWay>();
        // SAFETY: the registry only keeps the pointer, which is to a static of a module that is never unloaded.
        unsafe { abi::register_shared_data(MAKE_WAY_KEY.into(), std::ptr::from_ref(ours).cast()) };
        // SAFETY: it is null, or some copy has put it there as above.
        if let Some(make_way) = unsafe { theirs.as_ref() }.filter(|&theirs| !std::ptr::eq(theirs, ours)) {
            make_way();
        }
    }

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
