//! An arena's free blocks, in PyTorch's order: by size, then by address.
//!
//! ```text
//!  summary   0 1 0 0 …        one bit per word that has a bit set
//!              │
//!  occupied    0 0 1 0 1 …    one bit per bin that has a block
//!                  │   │
//!  trees           ●   ●      128 bins per power of two
//!                     ╱ ╲
//!                    ●   ●    a treap per bin
//! ```
//!
//! Bins are narrow, so most hold a block or two and an operation takes constant time. The treaps
//! keep the order exact, and the cost logarithmic when many blocks have one size.
//!
//! The bins take 16 KiB. So that thousands of pools or streams stay in the processor's cache, an
//! arena has a single treap until that gets deep.

use super::blocks::{BlockId, Blocks};
use super::treap::{self, Treap};
use crate::settings::ALIGNMENT_BYTES;

const BINS_PER_DOUBLING_LOG2: u32 = 7;
/// Enough for distinct bins up to 2 TiB; larger blocks share the last one.
const BINS: usize = 4096;
const WORD_BITS: usize = u64::BITS as usize;
const DEEPEST_SINGLE_TREE: usize = 4;

/// A block's size must not change while it is in the index.
#[derive(Clone, Debug, Default)]
pub struct FreeIndex {
    bins: Option<Box<Bins>>,
    /// Empty once there are bins.
    single: Treap,
}

impl FreeIndex {
    #[inline(always)]
    pub fn insert(&mut self, blocks: &mut Blocks, id: BlockId) {
        match &mut self.bins {
            Some(bins) => bins.insert(blocks, id),
            None => self.insert_in_single(blocks, id),
        }
    }

    #[inline(never)]
    fn insert_in_single(&mut self, blocks: &mut Blocks, id: BlockId) {
        if self.single.insert(blocks, id) > DEEPEST_SINGLE_TREE {
            self.make_bins(blocks);
        }
    }

    #[cold]
    fn make_bins(&mut self, blocks: &mut Blocks) {
        let empty =
            Bins { summary: 0, occupied: [0; BINS / WORD_BITS], trees: [Treap::default(); BINS] };
        let bins = self.bins.insert(Box::new(empty));
        while let Some(id) = self.single.first(blocks) {
            self.single.remove(blocks, id);
            bins.insert(blocks, id);
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, blocks: &mut Blocks, id: BlockId) {
        match &mut self.bins {
            Some(bins) => bins.remove(blocks, id),
            None => _ = self.single.remove(blocks, id),
        }
    }

    /// The first block of at least this size.
    #[inline(always)]
    pub fn first_fit(&self, blocks: &Blocks, size_bytes: u64) -> Option<BlockId> {
        match &self.bins {
            Some(bins) => bins.first_fit(blocks, size_bytes),
            None => self.single.first_fit(blocks, size_bytes),
        }
    }

    /// The block that follows this one in the order.
    pub fn next(&self, blocks: &Blocks, id: BlockId) -> Option<BlockId> {
        let later = || self.bins.as_ref()?.first_from(blocks, bin_of(blocks[id].size_bytes) + 1);
        treap::next(blocks, id).or_else(later)
    }

    /// All blocks of at least this size, in order.
    pub fn at_least(&self, blocks: &Blocks, size_bytes: u64) -> impl Iterator<Item = BlockId> {
        std::iter::successors(self.first_fit(blocks, size_bytes), |&id| self.next(blocks, id))
    }
}

#[derive(Clone, Debug)]
struct Bins {
    summary: u64,
    occupied: [u64; BINS / WORD_BITS],
    trees: [Treap; BINS],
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

impl Bins {
    #[inline(always)]
    fn insert(&mut self, blocks: &mut Blocks, id: BlockId) {
        let bin = bin_of(blocks[id].size_bytes);
        self.trees[bin].insert(blocks, id);
        self.occupied[bin / WORD_BITS] |= 1 << (bin % WORD_BITS);
        self.summary |= 1 << (bin / WORD_BITS);
    }

    #[inline(always)]
    fn remove(&mut self, blocks: &mut Blocks, id: BlockId) {
        let bin = bin_of(blocks[id].size_bytes);
        if self.trees[bin].remove(blocks, id) {
            let word = &mut self.occupied[bin / WORD_BITS];
            *word &= !(1 << (bin % WORD_BITS));
            self.summary &= !(u64::from(*word == 0) << (bin / WORD_BITS));
        }
    }

    #[inline(always)]
    fn first_fit(&self, blocks: &Blocks, size_bytes: u64) -> Option<BlockId> {
        let first = self.first_from(blocks, bin_of(size_bytes))?;
        if blocks[first].size_bytes >= size_bytes {
            return Some(first);
        }
        self.first_fit_within_bin(blocks, size_bytes)
    }

    #[inline(never)]
    fn first_fit_within_bin(&self, blocks: &Blocks, size_bytes: u64) -> Option<BlockId> {
        let bin = bin_of(size_bytes);
        self.trees[bin].first_fit(blocks, size_bytes).or_else(|| self.first_from(blocks, bin + 1))
    }

    #[inline(always)]
    fn first_from(&self, blocks: &Blocks, bin: usize) -> Option<BlockId> {
        let own_word = bin / WORD_BITS;
        let own_bits = self.occupied.get(own_word)? & (!0 << (bin % WORD_BITS));
        // The CPU cannot predict whether the bin's own word has an answer, so this has no branch.
        let words = self.summary & (!1 << own_word) | u64::from(own_bits != 0) << own_word;
        let word = words.trailing_zeros() as usize;
        let bits =
            std::hint::select_unpredictable(own_bits != 0, own_bits, *self.occupied.get(word)?);
        self.trees[word * WORD_BITS + bits.trailing_zeros() as usize].first(blocks)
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
            let (mut index, mut blocks) = (FreeIndex::default(), Blocks::default());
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
        let (mut index, mut blocks) = (FreeIndex::default(), Blocks::default());
        let mut ids: Vec<_> =
            (0..20_000).map(|n| insert(&mut index, &mut blocks, n * 1024, 512)).collect();
        assert!(ids.iter().all(|&id| depth(&blocks, id) < 50));
        for id in ids.extract_if(.., |id| id.get() % 4 != 0) {
            index.remove(&mut blocks, id);
        }
        assert!(ids.iter().all(|&id| depth(&blocks, id) < 40));
    }

    #[test]
    fn only_many_blocks_get_bins() {
        let (mut index, mut blocks) = (FreeIndex::default(), Blocks::default());
        for count in 1..=32 {
            insert(&mut index, &mut blocks, count << 20, count * 512);
            assert!(index.bins.is_none() || count > 5);
        }
        assert!(index.bins.is_some());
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
