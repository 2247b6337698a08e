//! Tells whether a block of HTTP/2 headers changes its connection's table (RFC 7541, section 6).

/// Whether no field of `block` adds to the table or resizes it. Such a block means the same if it comes again next.
pub fn leaves_table_alone(mut block: &[u8]) -> bool {
    while !block.is_empty() {
        if skip_harmless_field(&mut block).is_none() {
            return false;
        }
    }
    true
}

fn skip_harmless_field(block: &mut &[u8]) -> Option<()> {
    match block.first()? {
        // The name and the value are in the table.
        0x80.. => take_integer(block, 0x7f).map(drop),
        // It is added to the table, or gives that a new size.
        0x20.. => None,
        _ => {
            let spells_name = take_integer(block, 0x0f)? == 0;
            if spells_name {
                skip_string(block)?;
            }
            skip_string(block)
        }
    }
}

fn skip_string(block: &mut &[u8]) -> Option<()> {
    let length = take_integer(block, 0x7f)?;
    block.split_off(..length).map(drop)
}

/// It starts in the bits of `mask`. If those are all set, each further byte adds seven bits.
fn take_integer(block: &mut &[u8], mask: u8) -> Option<usize> {
    let mut value = usize::from(block.split_off_first()? & mask);
    if value < usize::from(mask) {
        return Some(value);
    }
    for shift in [0, 7, 14] {
        let byte = block.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_blocks_without_an_addition_or_a_new_size_leave_the_table_alone() {
        let long_value = [&b"\x04\xff\x01"[..], &[b'@'; 128]].concat();
        for block in
            [&b"\x82\xff\x40"[..], b"\x04\x02@@\x82", b"\x10\x01@\x01@", b"\x0f\x20\x01@", &long_value]
        {
            assert!(leaves_table_alone(block), "{block:x?}");
            for change in [&b"\x41\x01a"[..], b"\x20"] {
                assert!(!leaves_table_alone(&[block, change].concat()), "{block:x?}");
            }
        }
        for block in [&b"\x04\x03ab"[..], b"\xff", b"\xff\xff\xff\xff\xff\x01"] {
            assert!(!leaves_table_alone(block), "{block:x?}");
        }
    }
}
