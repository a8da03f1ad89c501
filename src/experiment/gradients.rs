//! Finds the blocks of the backward pass that belong to a call site.
//!
//! Autograd's thread has no Python stack. But a gradient has the size of its tensor, and autograd
//! frees what an operation saved right after it has worked out that operation's gradients.

use std::collections::{BTreeSet, HashMap, HashSet};

use vramsim_core::Tag;
use vramsim_replay::{Program, Step};
use vramsim_traces::Stacks;

/// The blocks of one size.
#[derive(Default)]
struct Alike {
    /// Whether the site makes any, and whether any other site does.
    of_site: bool,
    of_others: bool,
    /// How many of the site's are in use.
    held: usize,
    /// The events of all the backward pass's requests.
    backward: Vec<usize>,
    /// Those made while the site held one, since a block that has a stack was last freed.
    recent: Vec<usize>,
}

/// The sizes of the requests that belong to the `site`'s stacks, by event, and how many others have
/// the same sizes.
pub(super) fn find(
    stacks: &Stacks,
    program: &Program,
    site: &BTreeSet<Tag>,
) -> (HashMap<usize, u64>, usize) {
    let is_python = |&tag: &Tag| stacks.frames(tag).any(|frame| crate::sites::is_python(&frame));
    let named: HashSet<_> = stacks.tags().filter(is_python).chain(site.iter().copied()).collect();
    let (mut by_size, mut held) = (HashMap::<u64, Alike>::new(), HashMap::new());
    let mut found = HashMap::new();
    for entry in &program.entries {
        match entry.step {
            Step::Allocate { block, size_bytes, stack, .. } if named.contains(&stack) => {
                let (alike, is_ours) =
                    (by_size.entry(size_bytes).or_default(), site.contains(&stack));
                *if is_ours { &mut alike.of_site } else { &mut alike.of_others } = true;
                alike.held += usize::from(is_ours && block.is_some());
                held.extend(block.map(|block| (block, (size_bytes, is_ours))));
            }
            Step::Allocate { size_bytes, .. } => {
                let alike = by_size.entry(size_bytes).or_default();
                alike.backward.push(entry.event);
                alike.recent.extend((alike.held > 0).then_some(entry.event));
            }
            Step::Free { block, .. } => {
                let Some((size_bytes, is_ours)) = held.remove(&block) else { continue };
                let alike = by_size.entry(size_bytes).or_default();
                alike.held -= usize::from(is_ours);
                found.extend(alike.recent.drain(..).filter(|_| is_ours).map(|at| (at, size_bytes)));
            }
            _ => {}
        }
    }
    let mut all = 0;
    for (size_bytes, alike) in by_size.into_iter().filter(|(_, alike)| alike.of_site) {
        all += alike.backward.len();
        let events = if alike.of_others { alike.recent } else { alike.backward };
        found.extend(events.into_iter().map(|at| (at, size_bytes)));
    }
    let others = all - found.len();
    (found, others)
}
