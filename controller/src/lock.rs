//! Locks that outlast a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No update under these locks leaves its data half changed, so a panic elsewhere is no reason to stop.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
