//! The life of each segment: where it was, whose it was, and when it came and went.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use rangemap::RangeMap;
use rustc_hash::FxHashMap;
use vramsim_core::{Action, Bytes, PoolId, SegmentInfo, Settings, SizeClass, Stream};
use vramsim_traces::TraceEvent;

use super::Contradiction;
use crate::recording::{MAX_DEVICE_BYTES, Recording};

/// Pages of one stream and size class this close together are taken to share an address range.
/// Separate ranges lie more than a device's size apart.
const SAME_RANGE_BYTES: u64 = 32 << 30;
/// The size of the simulated device when nothing shows the real one.
const USUAL_TOTAL_BYTES: u64 = 256 << 30;

/// A plain segment, or an expandable segment's address range, from its creation to its release.
#[derive(Clone, Debug)]
pub(super) struct Life {
    pub base: u64,
    pub stream: Stream,
    pub class: SizeClass,
    /// A plain segment's size; `None` for an expandable one.
    pub size_bytes: Option<u64>,
    /// Its pool, if the file says.
    pub pool: Option<PoolId>,
    /// The event that created it; `None` if it is older than the history.
    pub born: Option<usize>,
    /// The event that released the last of it.
    pub died: Option<usize>,
    /// Its memory when the history began.
    pub start_runs: Vec<Range<u64>>,
    held_bytes: u64,
}

#[derive(Debug, Default)]
pub(super) struct Memory {
    pub lives: Vec<Life>,
    /// For each event, the life that its address lay in at the time.
    homes: Vec<Option<u32>>,
    /// The reserved bytes after each event that adds to them.
    pub levels: Vec<(usize, u64)>,
    /// The memory held now, and the base of each live range, while the history is followed.
    held: RangeMap<u64, u32>,
    bases: BTreeMap<u64, u32>,
    reserved_bytes: u64,
    /// The least distance from a range's base to the next segment above it.
    spacing_bytes: Option<u64>,
}

fn extent(event: &TraceEvent) -> Range<u64> {
    event.address..event.address + event.size_bytes
}

pub(super) fn is_growth(event: &TraceEvent) -> bool {
    matches!(event.action, Action::SegmentAlloc | Action::SegmentMap)
}

pub(super) fn is_release(event: &TraceEvent) -> bool {
    matches!(event.action, Action::SegmentFree | Action::SegmentUnmap)
}

pub(super) fn is_request(event: &TraceEvent) -> bool {
    matches!(event.action, Action::Alloc | Action::Oom)
}

impl Memory {
    /// Follows the segment events from `first` on.
    pub fn follow(
        recording: &Recording<'_>,
        first: usize,
        settings: &Settings,
    ) -> Result<Self, Contradiction> {
        let events = &*recording.events;
        let mut memory = Self { homes: vec![None; events.len()], ..Self::default() };
        for life in lives_at_start(recording, first, settings)? {
            memory.add_life(life);
        }
        let mut recent = FxHashMap::default();
        for (index, event) in events.iter().enumerate().skip(first) {
            if is_growth(event) {
                memory.grow(events, index, settings)?;
            }
            // A free's second half follows its first, and nothing in between can move the block.
            let repeats = index > first
                && (events[index - 1].action, event.action)
                    == (Action::FreeRequested, Action::FreeCompleted)
                && events[index - 1].address == event.address;
            let home = if repeats {
                memory.homes[index - 1]
            } else {
                memory.look_up(event.address, &mut recent)
            };
            memory.homes[index] =
                home.filter(|_| !matches!(event.action, Action::Oom | Action::Snapshot));
            if let (Some(home), Some(pool)) =
                (memory.home(index), recording.snapshot.details.pool(event.details))
            {
                memory.lives[home].pool = Some(pool);
            }
            if is_release(event) {
                memory.release(index, event)?;
                recent.clear();
            }
        }
        for segment in recording.final_segments() {
            if let Some(home) = memory.final_home(segment.address) {
                let life = &memory.lives[home];
                let kind = (segment.stream, segment.size_class, segment.is_expandable);
                if let Some(born) =
                    life.born.filter(|_| kind != (life.stream, life.class, life.is_expandable()))
                {
                    let problem = "has another stream or type in the final segments";
                    return Err(Contradiction::at(born, &events[born], problem));
                }
            }
        }
        memory.name_pools_by_address(recording.final_segments());
        Ok(memory)
    }

    /// The life that an address lies in now. Programs use the same addresses again and again, and
    /// only a release can change an answer.
    fn look_up(&self, address: u64, recent: &mut FxHashMap<u64, u32>) -> Option<u32> {
        match recent.entry(address) {
            Entry::Occupied(known) => Some(*known.get()),
            Entry::Vacant(unknown) => Some(*unknown.insert(*self.held.get(&address)?)),
        }
    }

    /// Gives each life that is never released the pool of the segment at its address.
    pub fn name_pools_by_address(&mut self, segments: &[SegmentInfo]) {
        for segment in segments {
            if let Some(home) = self.final_home(segment.address) {
                self.lives[home].pool = Some(segment.pool);
            }
        }
    }

    /// The life that an event's address lay in.
    pub fn home(&self, event: usize) -> Option<usize> {
        self.homes.get(event).copied().flatten().map(|home| home as usize)
    }

    /// The life that an address lies in at dump time.
    pub fn final_home(&self, address: u64) -> Option<usize> {
        self.held.get(&address).map(|&home| home as usize)
    }

    /// The life that an address lay in just before an event.
    pub fn home_before(&self, event: usize, address: u64) -> Option<usize> {
        let is_alive = |life: &Life| {
            life.born.is_none_or(|born| born <= event) && life.died.is_none_or(|died| event <= died)
        };
        let below = self
            .lives
            .iter()
            .enumerate()
            .filter(|(_, life)| is_alive(life) && life.base <= address);
        below.max_by_key(|(_, life)| life.base).map(|(home, _)| home)
    }

    pub fn start_bytes(&self) -> u64 {
        self.lives.iter().flat_map(|life| &life.start_runs).map(|run| run.end - run.start).sum()
    }

    /// The highest level that the allocator grew to.
    pub fn peak_bytes(&self) -> u64 {
        self.levels.iter().map(|&(_, level)| level).max().unwrap_or(0)
    }

    /// A size for the simulated device. An address range is an eighth larger than its device, so
    /// where the recording has ranges, this is the largest size that keeps them apart.
    pub fn device_bytes(&self, settings: &Settings) -> u64 {
        let peak_bytes = self.peak_bytes().max(self.start_bytes());
        let page_bytes = settings.page_bytes(SizeClass::Large);
        let fitting = self.spacing_bytes.map(|spacing| spacing.saturating_sub(page_bytes) / 9 * 8);
        fitting.unwrap_or(u64::MAX).min(USUAL_TOTAL_BYTES.max(2 * peak_bytes)).max(peak_bytes)
    }

    fn add_life(&mut self, life: Life) -> u32 {
        let home = self.lives.len() as u32;
        let runs = life.start_runs.clone();
        self.lives.push(life);
        self.set_base(home);
        for run in runs {
            self.hold(home, run);
        }
        home
    }

    fn set_base(&mut self, home: u32) {
        let base = self.lives[home as usize].base;
        self.bases.insert(base, home);
        let below =
            self.bases.range(..base).next_back().map(|(&below, &home)| (home, base - below));
        let above = self.bases.range(base + 1..).next().map(|(&above, _)| (home, above - base));
        for (lower, distance_bytes) in below.into_iter().chain(above) {
            if self.lives[lower as usize].is_expandable() {
                self.spacing_bytes =
                    Some(distance_bytes.min(self.spacing_bytes.unwrap_or(u64::MAX)));
            }
        }
    }

    fn hold(&mut self, home: u32, run: Range<u64>) {
        self.lives[home as usize].held_bytes += run.end - run.start;
        self.reserved_bytes += run.end - run.start;
        self.held.insert(run, home);
    }

    fn grow(
        &mut self,
        events: &[TraceEvent],
        index: usize,
        settings: &Settings,
    ) -> Result<(), Contradiction> {
        let event = &events[index];
        if self.held.overlaps(&extent(event)) {
            return Err(Contradiction::at(index, event, "overlaps a segment that is still held"));
        }
        let request = events[index..].iter().find(|event| is_request(event));
        let class = request.map_or(SizeClass::Large, |request| SizeClass::of(request.size_bytes));
        let life = Life { born: Some(index), start_runs: Vec::new(), ..Life::new(event, class) };
        let home = self.range_for(&life, settings).unwrap_or_else(|| self.add_life(life));
        self.hold(home, extent(event));
        if self.reserved_bytes > MAX_DEVICE_BYTES {
            let problem = format!("takes the device past {}", Bytes(MAX_DEVICE_BYTES));
            return Err(Contradiction::at(index, event, &problem));
        }
        self.levels.push((index, self.reserved_bytes));
        Ok(())
    }

    /// The live range that new pages belong to. They go right after mapped ones, or at its base.
    fn range_for(&mut self, pages: &Life, settings: &Settings) -> Option<u32> {
        let is_alike = |home: &u32| self.lives[*home as usize].could_share_range(pages, settings);
        let extended = self.held.get(&(pages.base - 1)).or_else(|| self.bases.get(&pages.base));
        if let Some(home) = extended.copied().filter(is_alike) {
            return Some(home);
        }
        // A range from before the history may start below the lowest page seen so far.
        let (&seen_base, &home) =
            self.bases.range(pages.base..).next().filter(|(_, home)| is_alike(home))?;
        let life = &mut self.lives[home as usize];
        if life.born.is_some() || seen_base - pages.base > SAME_RANGE_BYTES {
            return None;
        }
        life.base = pages.base;
        self.bases.remove(&seen_base);
        self.set_base(home);
        Some(home)
    }

    fn release(&mut self, index: usize, event: &TraceEvent) -> Result<(), Contradiction> {
        let mut rest = extent(event);
        while !rest.is_empty() {
            // `compact` maps anywhere in a range, so one unmap can span what looked like several.
            let held = self
                .held
                .get_key_value(&rest.start)
                .filter(|(run, _)| rest.end <= run.end || event.action == Action::SegmentUnmap);
            let Some((run, &home)) = held else {
                return Err(Contradiction::at(index, event, "releases memory that is not held"));
            };
            let part = rest.start..rest.end.min(run.end);
            rest.start = part.end;
            self.reserved_bytes -= part.end - part.start;
            let life = &mut self.lives[home as usize];
            life.held_bytes -= part.end - part.start;
            self.held.remove(part);
            if life.held_bytes == 0 {
                life.died = Some(index);
                self.bases.remove(&life.base);
            }
        }
        Ok(())
    }
}

impl Life {
    fn new(event: &TraceEvent, class: SizeClass) -> Self {
        Self {
            base: event.address,
            stream: event.stream,
            class,
            size_bytes: matches!(event.action, Action::SegmentAlloc | Action::SegmentFree)
                .then_some(event.size_bytes),
            pool: None,
            born: None,
            died: None,
            start_runs: vec![extent(event)],
            held_bytes: 0,
        }
    }

    pub fn is_expandable(&self) -> bool {
        self.size_bytes.is_none()
    }

    fn could_share_range(&self, other: &Self, settings: &Settings) -> bool {
        self.is_expandable()
            && other.is_expandable()
            && (self.stream, self.class) == (other.stream, other.class)
            && self.base.abs_diff(other.base).is_multiple_of(settings.page_bytes(self.class))
    }
}

/// Undoes the history from the final state. Without a final state, the start is taken to be empty.
fn lives_at_start(
    recording: &Recording<'_>,
    first: usize,
    settings: &Settings,
) -> Result<Vec<Life>, Contradiction> {
    let Some(segments) = &recording.final_state else { return Ok(Vec::new()) };
    let mut known = Vec::new();
    let mut held = RangeMap::new();
    for segment in segments {
        let action = if segment.is_expandable { Action::SegmentMap } else { Action::SegmentAlloc };
        let event = TraceEvent::new(action, segment.address, segment.size_bytes, segment.stream);
        held.insert(extent(&event), known.len());
        known.push(Life { pool: Some(segment.pool), ..Life::new(&event, segment.size_class) });
    }
    let (mut has_class, mut classless) = (vec![true; known.len()], 0);
    for (index, event) in recording.events.iter().enumerate().skip(first).rev() {
        if is_growth(event) {
            if held.gaps(&extent(event)).next().is_some() {
                let problem = "is never released, yet is missing from the final segments";
                return Err(Contradiction::at(index, event, problem));
            }
            held.remove(extent(event));
        } else if is_release(event) {
            if held.overlaps(&extent(event)) {
                return Err(Contradiction::at(
                    index,
                    event,
                    "is released, yet is still held later",
                ));
            }
            let is_small = event.size_bytes < settings.page_bytes(SizeClass::Large).min(10 << 20);
            held.insert(extent(event), known.len());
            known
                .push(Life::new(event, if is_small { SizeClass::Small } else { SizeClass::Large }));
            has_class.push(event.action == Action::SegmentFree || is_small);
            classless += usize::from(has_class.last() == Some(&false));
        } else if classless > 0
            && event.action == Action::FreeCompleted
            && let Some(&home) = held.get(&event.address)
            && !std::mem::replace(&mut has_class[home], true)
        {
            known[home].class = SizeClass::of(event.size_bytes);
            classless -= 1;
        }
    }
    if held.iter().map(|(run, _)| run.end - run.start).sum::<u64>() > MAX_DEVICE_BYTES {
        let problem = format!("the segments add up to more than {}", Bytes(MAX_DEVICE_BYTES));
        return Err(Contradiction { event: first, problem });
    }
    let pieces = held.into_iter().map(|(run, home)| {
        (Life { base: run.start, start_runs: vec![run], ..known[home].clone() }, has_class[home])
    });
    Ok(join_into_ranges(pieces, settings))
}

/// Groups pieces of memory, given in address order and each with whether its class is certain.
fn join_into_ranges(pieces: impl Iterator<Item = (Life, bool)>, settings: &Settings) -> Vec<Life> {
    let mut lives: Vec<(Life, bool)> = Vec::new();
    for (mut piece, has_class) in pieces {
        if let Some((last, last_has_class)) = lives.last_mut()
            && let Some(last_run) = last.start_runs.last().cloned()
        {
            let is_near = piece.base - last_run.end <= SAME_RANGE_BYTES;
            let is_same_pool = last.pool.zip(piece.pool).map_or(is_near, |(a, b)| a == b);
            if is_near
                && piece.stream == last.stream
                && piece.is_expandable()
                && last.is_expandable()
            {
                match (*last_has_class, has_class) {
                    (_, false) => piece.class = last.class,
                    (false, true) => (last.class, *last_has_class) = (piece.class, true),
                    (true, true) => {}
                }
            }
            if is_same_pool && last.could_share_range(&piece, settings) {
                last.pool = last.pool.or(piece.pool);
                if piece.base == last_run.end {
                    last.start_runs.pop();
                    piece.start_runs[0].start = last_run.start;
                }
                last.start_runs.append(&mut piece.start_runs);
                continue;
            }
        }
        lives.push((piece, has_class));
    }
    // A range that was emptied and made again in one place may have changed pools meanwhile.
    lives.into_iter().map(|(life, _)| Life { pool: None, ..life }).collect()
}
