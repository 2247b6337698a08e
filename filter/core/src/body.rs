//! A request body, read a window at a time.

use std::borrow::Cow;

/// Wasm memory never shrinks, so a body is never copied into it whole.
pub const WINDOW: usize = 64 << 10;

pub trait Body {
    /// Some of the bytes from `start` on. Empty only at the end of the body.
    fn window(&self, start: usize) -> Cow<'_, [u8]>;
}

impl Body for &[u8] {
    fn window(&self, start: usize) -> Cow<'_, [u8]> {
        Cow::Borrowed(self.get(start..).unwrap_or_default())
    }
}

/// The body is not in the format that its path promises. That is for the model server to judge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unreadable;

/// A position in a [`Body`] that only moves forward.
pub(crate) struct Cursor<'a> {
    body: &'a dyn Body,
    window: Cow<'a, [u8]>,
    window_start: usize,
    at: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(body: &'a dyn Body) -> Self {
        Self { body, window: Cow::Borrowed(&[]), window_start: 0, at: 0 }
    }

    pub fn offset(&self) -> usize {
        self.window_start.saturating_add(self.at)
    }

    /// The bytes at hand. Empty only at the end of the body.
    #[inline]
    pub fn rest(&mut self) -> &[u8] {
        if self.at >= self.window.len() {
            self.refill();
        }
        self.window.get(self.at..).unwrap_or_default()
    }

    #[inline]
    pub fn advance(&mut self, count: usize) {
        self.at = self.at.saturating_add(count);
    }

    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        self.rest().first().copied()
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8, Unreadable> {
        let byte = self.peek().ok_or(Unreadable)?;
        self.at += 1;
        Ok(byte)
    }

    #[cold]
    fn refill(&mut self) {
        self.window_start = self.offset();
        self.at = 0;
        // Freed first, so that the next window lands in the same, still cached, memory.
        self.window = Cow::Borrowed(&[]);
        self.window = self.body.window(self.window_start);
    }
}

/// A body cut into windows of one size.
#[cfg(test)]
pub(crate) struct Windowed<'a>(pub &'a [u8], pub usize);

#[cfg(test)]
impl Body for Windowed<'_> {
    fn window(&self, start: usize) -> Cow<'_, [u8]> {
        Cow::Owned(self.0.iter().skip(start).take(self.1).copied().collect())
    }
}
