//! Finds token counts in gRPC messages that arrive in pieces. Offsets are 64 bits wide on wasm32 too.

use super::findings::{Findings, Number};

/// Each number by the field numbers that lead to it.
pub type ProtoTable = &'static [(&'static [u64], Number)];

/// A flag, and a length of four bytes.
const HEADER_BYTES: u32 = 5;

#[derive(Clone, Copy, Default, PartialEq)]
enum Expect {
    #[default]
    Header,
    Tag,
    Value,
    Length,
    /// Nothing, until this offset.
    Skip(u64),
}

#[derive(Default)]
pub(super) struct Frames {
    table: ProtoTable,
    expect: Expect,
    offset: u64,
    /// The header or varint being read, and how many of its bytes have come.
    value: u64,
    length: u32,
    /// Where each open message ends, outermost first.
    ends: Vec<u64>,
    /// The numbers of the fields that hold the nested ones, and then that of the field being read.
    path: Vec<u64>,
}

impl Frames {
    pub fn new(table: ProtoTable) -> Self {
        Self { table, ..Self::default() }
    }

    pub fn feed(&mut self, mut chunk: &[u8], found: &mut Findings) {
        while let [byte, rest @ ..] = chunk {
            if let Expect::Skip(until) = self.expect {
                let count = until.saturating_sub(self.offset).min(chunk.len() as u64);
                self.offset += count;
                chunk = chunk.get(count as usize..).unwrap_or_default();
            } else {
                self.offset += 1;
                chunk = rest;
                self.take(*byte, found);
            }
            self.close_messages();
        }
    }

    fn take(&mut self, byte: u8, found: &mut Findings) {
        let is_header = self.expect == Expect::Header;
        self.value = if is_header {
            self.value << 8 | u64::from(byte)
        } else {
            self.value | u64::from(byte & 0x7f).unbounded_shl(self.length.saturating_mul(7))
        };
        self.length = self.length.saturating_add(1);
        if if is_header { self.length < HEADER_BYTES } else { byte >= 0x80 } {
            return;
        }
        let value = std::mem::take(&mut self.value);
        self.length = 0;
        let end = self.ends.last().copied().unwrap_or(self.offset);
        let after = |length: u64| self.offset.saturating_add(length).min(end);
        self.expect = match self.expect {
            Expect::Header => {
                let end = self.offset + (value & u64::from(u32::MAX));
                self.ends.push(end);
                found.events = found.events.saturating_add(1);
                if value >> 32 == 0 { Expect::Tag } else { Expect::Skip(end) }
            }
            Expect::Tag => {
                self.path.truncate(self.ends.len().saturating_sub(1));
                self.path.push(value >> 3);
                match value & 7 {
                    0 => Expect::Value,
                    1 => Expect::Skip(after(8)),
                    2 => Expect::Length,
                    5 => Expect::Skip(after(4)),
                    _ => Expect::Skip(end),
                }
            }
            Expect::Value => {
                if let Some(&(_, number)) = self.table.iter().find(|(path, _)| *path == self.path) {
                    found.set(number, value);
                }
                Expect::Tag
            }
            _ if self
                .table
                .iter()
                .any(|(path, _)| path.len() > self.path.len() && path.starts_with(&self.path)) =>
            {
                self.ends.push(after(value));
                Expect::Tag
            }
            _ => Expect::Skip(after(value)),
        };
    }

    /// Whatever a message was in the middle of, it ends with it.
    fn close_messages(&mut self) {
        if matches!(self.expect, Expect::Skip(until) if until <= self.offset) {
            self.expect = Expect::Tag;
        }
        while self.ends.pop_if(|end| *end <= self.offset).is_some() {
            self.expect = if self.ends.is_empty() { Expect::Header } else { Expect::Tag };
            (self.value, self.length) = (0, 0);
        }
    }
}
