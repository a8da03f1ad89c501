//! The tensors of one moment, as a tree of the calls that made them.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::moment::{Layout, live_bytes};
use crate::sites::Sites;

/// A deeper stack loses its middle, since people recognise the two ends.
const DEEPEST: usize = 40;
/// A call with less than one part in this many of the tensors' bytes is too thin to see.
const THINNEST: u64 = 2000;

#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct Flame {
    name: String,
    bytes: u64,
    children: Vec<Flame>,
}

impl Flame {
    pub fn new(layout: &Layout, sites: &Sites<'_>) -> Self {
        let mut by_stack: BTreeMap<_, u64> = BTreeMap::new();
        for block in layout.segments.iter().flat_map(|segment| &segment.blocks) {
            if let Some(&site) = layout.site_of.get(&block.address) {
                *by_stack.entry((site, block.tag)).or_default() += live_bytes(block);
            }
        }
        let mut root = Self { name: "all tensors".to_owned(), ..Self::default() };
        for ((site, stack), bytes) in by_stack {
            let mut path = vec![layout.sites[site].phase.to_string()];
            path.extend(sites.calls(stack).iter().map(ToString::to_string));
            if path.len() > DEEPEST {
                path.splice(DEEPEST / 2..path.len() - DEEPEST / 2, ["...".to_owned()]);
            }
            root.add(&path, bytes);
        }
        root.prune(root.bytes / THINNEST);
        root
    }

    fn add(&mut self, path: &[String], bytes: u64) {
        self.bytes += bytes;
        let Some((name, rest)) = path.split_first() else { return };
        let index =
            self.children.iter().position(|child| child.name == *name).unwrap_or_else(|| {
                self.children.push(Self { name: name.clone(), ..Self::default() });
                self.children.len() - 1
            });
        self.children[index].add(rest, bytes);
    }

    fn prune(&mut self, least_bytes: u64) {
        self.children.retain(|child| child.bytes > least_bytes);
        self.children.sort_by_key(|child| std::cmp::Reverse(child.bytes));
        self.children.iter_mut().for_each(|child| child.prune(least_bytes));
    }
}
