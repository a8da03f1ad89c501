//! The warm-cache workload, which every benchmark of allocation speed runs.
//!
//! A fixed number of blocks is alive. Each step replaces a random one with a block whose size is
//! log-uniform from 512 B to 64 MiB. `torch_warm_cache.cpp` repeats the generator for PyTorch.

use std::hint::black_box;
use std::time::Instant;

const LIVE_BLOCKS: usize = 1000;
const WARM_UP_ROUNDS: usize = 3;

/// The index of the block that each step replaces, and the new size in bytes.
pub fn replacements(live_blocks: usize, seed: u64) -> impl Iterator<Item = (usize, u64)> {
    let mut state = seed;
    let mut uniform = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 11) as f64 / (1u64 << 53) as f64
    };
    std::iter::repeat_with(move || {
        ((uniform() * live_blocks as f64) as usize, (9.0 + 17.0 * uniform()).exp2() as u64)
    })
}

/// The time of one step with 1,000 blocks alive, as the median of `rounds` rounds.
pub fn nanoseconds_per_pair<B, E>(
    (rounds, steps): (usize, usize),
    mut allocate: impl FnMut(u64) -> Result<B, E>,
    mut free: impl FnMut(B) -> Result<(), E>,
) -> Result<f64, E> {
    let round: Vec<_> = replacements(LIVE_BLOCKS, 1).take(steps).collect();
    let (mut live, mut times) = ([const { None }; LIVE_BLOCKS], Vec::new());
    for _ in 0..WARM_UP_ROUNDS + rounds {
        let start = Instant::now();
        for &(index, size_bytes) in &round {
            live[index].take().map_or(Ok(()), &mut free)?;
            live[index] = Some(allocate(black_box(size_bytes))?);
        }
        times.push(start.elapsed().as_nanos() as f64 / steps as f64);
    }
    live.into_iter().flatten().try_for_each(free)?;
    times[WARM_UP_ROUNDS..].sort_by(f64::total_cmp);
    Ok(times[WARM_UP_ROUNDS + rounds / 2])
}

/// Frees a block that is an owned handle.
pub fn by_dropping<B, E>(_block: B) -> Result<(), E> {
    Ok(())
}
