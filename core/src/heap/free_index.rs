//! An arena's free blocks, in PyTorch's order: by size, then by address.
//!
//! ```text
//!  summary   0 1 0 0 …        one bit per word that has a bit set
//!              │
//!  occupied    0 0 1 0 1 …    one bit per bin that has a block
//!                  │   │
//!  roots           ●   ●      128 bins per power of two
//!                     ╱ ╲
//!                    ●   ●    a treap per bin, linked through the blocks themselves
//! ```
//!
//! Bins are narrow, so most hold a block or two and an operation takes constant time. The treaps
//! keep the order exact, and the cost logarithmic when many blocks have one size. Nothing here
//! allocates after construction.

use super::blocks::{BlockId, Blocks, TreeLinks};
use crate::settings::ALIGNMENT_BYTES;

const BINS_PER_DOUBLING_LOG2: u32 = 7;
/// Enough for distinct bins up to 2 TiB; larger blocks share the last one.
const BINS: usize = 4096;
const WORD_BITS: usize = u64::BITS as usize;

const LEFT: usize = 0;
const RIGHT: usize = 1;

/// A block's size must not change while it is in the index.
#[derive(Clone, Debug)]
pub struct FreeIndex {
    summary: u64,
    occupied: [u64; BINS / WORD_BITS],
    roots: Box<[Option<BlockId>; BINS]>,
}

/// Never decreases as the size grows.
#[inline]
fn bin_of(size_bytes: u64) -> usize {
    // A float's bits are its exponent and then its leading digits, which is just what names a bin.
    // The signed conversion is one instruction. A size with the top bit set still gets the last bin.
    let bits = |size_bytes: u64| (size_bytes as i64 as f64).to_bits();
    let above_least = bits(size_bytes).saturating_sub(bits(ALIGNMENT_BYTES));
    let shift = f64::MANTISSA_DIGITS - 1 - BINS_PER_DOUBLING_LOG2;
    ((above_least >> shift) as usize).min(BINS - 1)
}

/// A parent's priority is at least its children's. Hashing the id keeps runs reproducible.
#[inline]
fn priority(id: BlockId) -> u32 {
    let mixed = id.get().wrapping_mul(0x9e37_79b9);
    (mixed ^ (mixed >> 15)).wrapping_mul(0x85eb_ca6b)
}

#[inline]
fn order(blocks: &Blocks, id: BlockId) -> (u64, u32, u64) {
    let block = &blocks[id];
    (block.size_bytes, block.tie_rank, block.address)
}

#[inline]
fn leftmost(blocks: &Blocks, mut id: BlockId) -> BlockId {
    while let Some(left) = blocks[id].tree.children[LEFT] {
        id = left;
    }
    id
}

#[inline]
fn side_of(blocks: &Blocks, parent: BlockId, child: BlockId) -> usize {
    usize::from(blocks[parent].tree.children[RIGHT] == Some(child))
}

impl FreeIndex {
    pub fn new() -> Self {
        Self { summary: 0, occupied: [0; BINS / WORD_BITS], roots: Box::new([None; BINS]) }
    }

    #[inline(always)]
    pub fn insert(&mut self, blocks: &mut Blocks, id: BlockId) {
        let block = &mut blocks[id];
        let bin = bin_of(block.size_bytes);
        block.tree = TreeLinks::default();
        if let Some(root) = self.roots[bin] {
            return self.insert_under(blocks, bin, id, root);
        }
        self.roots[bin] = Some(id);
        self.occupied[bin / WORD_BITS] |= 1 << (bin % WORD_BITS);
        self.summary |= 1 << (bin / WORD_BITS);
    }

    #[inline(never)]
    fn insert_under(&mut self, blocks: &mut Blocks, bin: usize, id: BlockId, mut parent: BlockId) {
        let key = order(blocks, id);
        loop {
            let side = usize::from(order(blocks, parent) < key);
            match blocks[parent].tree.children[side] {
                Some(child) => parent = child,
                None => break blocks[parent].tree.children[side] = Some(id),
            }
        }
        blocks[id].tree.parent = Some(parent);
        while let Some(parent) = blocks[id].tree.parent.filter(|&up| priority(up) < priority(id)) {
            self.rotate_up(blocks, bin, id, parent);
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, blocks: &mut Blocks, id: BlockId) {
        let block = &blocks[id];
        let (bin, TreeLinks { parent, children: [left, right] }) =
            (bin_of(block.size_bytes), block.tree);
        if [parent, left, right].iter().fold(0, |any, link| any | link.map_or(0, BlockId::get)) != 0
        {
            return self.remove_from_tree(blocks, bin, id);
        }
        self.roots[bin] = None;
        let word = &mut self.occupied[bin / WORD_BITS];
        *word &= !(1 << (bin % WORD_BITS));
        self.summary &= !(u64::from(*word == 0) << (bin / WORD_BITS));
    }

    #[inline(never)]
    fn remove_from_tree(&mut self, blocks: &mut Blocks, bin: usize, id: BlockId) {
        while let [Some(left), Some(right)] = blocks[id].tree.children {
            let child = std::cmp::max_by_key(left, right, |&child| priority(child));
            self.rotate_up(blocks, bin, child, id);
        }
        let [left, right] = blocks[id].tree.children;
        self.replace(blocks, bin, id, left.or(right));
    }

    /// The first block of at least this size.
    #[inline(always)]
    pub fn first_fit(&self, blocks: &Blocks, size_bytes: u64) -> Option<BlockId> {
        let first = self.first_from_bin(blocks, bin_of(size_bytes))?;
        if blocks[first].size_bytes >= size_bytes {
            return Some(first);
        }
        self.first_fit_within_bin(blocks, size_bytes)
    }

    #[inline(never)]
    fn first_fit_within_bin(&self, blocks: &Blocks, size_bytes: u64) -> Option<BlockId> {
        let bin = bin_of(size_bytes);
        let (mut cursor, mut best) = (self.roots[bin], None);
        while let Some(id) = cursor {
            let fits = blocks[id].size_bytes >= size_bytes;
            best = if fits { cursor } else { best };
            cursor = blocks[id].tree.children[usize::from(!fits)];
        }
        best.or_else(|| self.first_from_bin(blocks, bin + 1))
    }

    /// The block that follows this one in the order.
    pub fn next(&self, blocks: &Blocks, id: BlockId) -> Option<BlockId> {
        if let Some(right) = blocks[id].tree.children[RIGHT] {
            return Some(leftmost(blocks, right));
        }
        let mut child = id;
        while let Some(parent) = blocks[child].tree.parent {
            if side_of(blocks, parent, child) == LEFT {
                return Some(parent);
            }
            child = parent;
        }
        self.first_from_bin(blocks, bin_of(blocks[id].size_bytes) + 1)
    }

    /// All blocks of at least this size, in order.
    pub fn at_least(&self, blocks: &Blocks, size_bytes: u64) -> impl Iterator<Item = BlockId> {
        std::iter::successors(self.first_fit(blocks, size_bytes), |&id| self.next(blocks, id))
    }

    #[inline(always)]
    fn first_from_bin(&self, blocks: &Blocks, bin: usize) -> Option<BlockId> {
        let own_word = bin / WORD_BITS;
        let own_bits = self.occupied.get(own_word)? & (!0 << (bin % WORD_BITS));
        // The CPU cannot predict whether the bin's own word has an answer, so this has no branch.
        let words = self.summary & (!1 << own_word) | u64::from(own_bits != 0) << own_word;
        let word = words.trailing_zeros() as usize;
        let bits =
            std::hint::select_unpredictable(own_bits != 0, own_bits, *self.occupied.get(word)?);
        let root = self.roots[word * WORD_BITS + bits.trailing_zeros() as usize]?;
        Some(leftmost(blocks, root))
    }

    /// Puts `new` in `old`'s place in the tree.
    #[inline]
    fn replace(&mut self, blocks: &mut Blocks, bin: usize, old: BlockId, new: Option<BlockId>) {
        let parent = blocks[old].tree.parent;
        if let Some(new) = new {
            blocks[new].tree.parent = parent;
        }
        match parent {
            Some(parent) => {
                let side = side_of(blocks, parent, old);
                blocks[parent].tree.children[side] = new;
            }
            None => self.roots[bin] = new,
        }
    }

    fn rotate_up(&mut self, blocks: &mut Blocks, bin: usize, child: BlockId, parent: BlockId) {
        let side = side_of(blocks, parent, child);
        self.replace(blocks, bin, parent, Some(child));
        let inner = blocks[child].tree.children[1 - side].replace(parent);
        blocks[parent].tree.children[side] = inner;
        blocks[parent].tree.parent = Some(child);
        if let Some(inner) = inner {
            blocks[inner].tree.parent = Some(parent);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::SizeClass;
    use crate::heap::blocks::{ArenaId, Block};

    fn insert(index: &mut FreeIndex, blocks: &mut Blocks, address: u64, size: u64) -> BlockId {
        let id = blocks.insert(Block::whole(address, size, ArenaId::default(), SizeClass::Large));
        index.insert(blocks, id);
        id
    }

    fn depth(blocks: &Blocks, id: BlockId) -> usize {
        std::iter::successors(Some(id), |&id| blocks[id].tree.parent).count()
    }

    /// Tiny, crowded and extreme sizes, so that bins are shared, skipped and clamped.
    fn sizes() -> impl Strategy<Value = u64> {
        prop_oneof![1..70u64, 4096..4200u64, (0..52u32, 1..4u64).prop_map(|(n, k)| k << n)]
            .prop_map(|units| units * 512)
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 64, ..Config::default() })]

        #[test]
        fn it_agrees_with_a_sorted_map(
            steps in prop::collection::vec((sizes(), any::<u32>(), 0..3u8), 1..400),
        ) {
            let (mut index, mut blocks) = (FreeIndex::new(), Blocks::default());
            let mut model = BTreeMap::new();
            for (size, address, kind) in steps {
                let fit = model.range((size, 0)..).next().map(|(&key, &id)| (key, id));
                prop_assert_eq!(index.first_fit(&blocks, size), fit.map(|(_, id)| id));
                if let (0, Some((key, id))) = (kind, fit) {
                    model.remove(&key);
                    index.remove(&mut blocks, id);
                    blocks.remove(id);
                } else {
                    model.entry((size, address))
                        .or_insert_with(|| insert(&mut index, &mut blocks, address.into(), size));
                }
            }
            prop_assert!(index.at_least(&blocks, 0).eq(model.into_values()));
        }
    }

    #[test]
    fn many_blocks_of_one_size_stay_shallow() {
        let (mut index, mut blocks) = (FreeIndex::new(), Blocks::default());
        let mut ids: Vec<_> =
            (0..20_000).map(|n| insert(&mut index, &mut blocks, n * 1024, 512)).collect();
        assert!(ids.iter().all(|&id| depth(&blocks, id) < 50));
        for id in ids.extract_if(.., |id| id.get() % 4 != 0) {
            index.remove(&mut blocks, id);
        }
        assert!(ids.iter().all(|&id| depth(&blocks, id) < 40));
    }

    #[test]
    fn each_doubling_has_128_bins() {
        assert_eq!(
            [0, 512, 1024, 1536, 1 << 17, 257 << 9].map(bin_of),
            [0, 0, 128, 192, 1024, 1024]
        );
        assert_eq!(bin_of(2 << 30) - bin_of(1 << 30), 128);
        assert_eq!(bin_of(u64::MAX), BINS - 1);
    }
}
