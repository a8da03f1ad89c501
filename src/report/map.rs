//! The segments of one moment, as the page draws them.

use serde::Serialize;

use crate::moment::Layout;

#[derive(Clone, Debug, Serialize)]
pub(super) struct Segment {
    bytes: u64,
    /// Its address, stream and pool.
    about: String,
    /// Each block's size, its part of the breakdown, and its site if it is in use.
    blocks: Vec<(u64, u8, Option<usize>)>,
}

/// The segments, largest first. A coarse map merges adjacent blocks that have the same colour.
pub(super) fn segments(layout: &Layout, is_coarse: bool) -> Vec<Segment> {
    let mut parts = layout.parts.iter().copied();
    let mut segments = Vec::new();
    for segment in &layout.segments {
        let mut blocks: Vec<(u64, u8, Option<usize>)> = Vec::new();
        for (block, part) in segment.blocks.iter().zip(&mut parts) {
            let site = layout.site_of.get(&block.address).copied();
            match blocks.last_mut() {
                Some(last) if is_coarse && last.1 == part => {
                    *last = (last.0 + block.size_bytes, part, None)
                }
                _ => blocks.push((block.size_bytes, part, site)),
            }
        }
        let pool = if segment.pool.is_private() { ", in a private pool" } else { "" };
        let about = format!("at {:#x}, stream {:#x}{pool}", segment.address, segment.stream.0);
        segments.push(Segment { bytes: segment.size_bytes, about, blocks });
    }
    segments.sort_by_key(|segment| std::cmp::Reverse(segment.bytes));
    segments
}
