//! What the kernel's list of mappings says about the program's memory.

use std::fs::File;
use std::io::{BufRead, BufReader};

/// Whether any of `bytes` may lie in a shared mapping, whose file a pin for writing would modify.
pub(super) fn may_be_shared(bytes: &[u8]) -> bool {
    let Ok(maps) = File::open("/proc/self/maps") else { return true };
    let (start, end) = (bytes.as_ptr_range().start.addr(), bytes.as_ptr_range().end.addr());
    for line in BufReader::new(maps).split(b'\n') {
        let Some((from, to, is_shared)) = line.ok().and_then(|line| parse(&line)) else {
            return true;
        };
        // The lines are in the order of their addresses.
        if from >= end {
            break;
        }
        if to > start && is_shared {
            return true;
        }
    }
    false
}

/// A line starts as `7f00a000-7f00c000 rw-s`. The path at its end need not be UTF-8.
fn parse(line: &[u8]) -> Option<(usize, usize, bool)> {
    let mut fields = line.split(|byte| *byte == b' ');
    let (from, to) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
    let address = |digits| usize::from_str_radix(digits, 16).ok();
    Some((address(from)?, address(to)?, fields.next()?.ends_with(b"s")))
}
