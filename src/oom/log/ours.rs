//! The message of vramsim's own allocator: alone, or after PyTorch's words under `install()`.

use crate::job::AllocatorKind;
use crate::moment::Breakdown;
use crate::oom::Figures;
use crate::oom::squeezed::Text;

pub(super) const OPENING: &str = "isoutofmemory:arequestfor";
const SIGNATURE: &str = "vramsim(";
const LONGEST_SETTINGS_BYTES: usize = 400;

/// Whether our words, if they come next, continue a message that began in PyTorch's words.
pub(super) fn follows_pytorchs_words(before: &str) -> bool {
    let near = &before[before.len().saturating_sub(LONGEST_SETTINGS_BYTES)..];
    near.trim_end_matches(|c: char| c.is_ascii_digit()).ends_with("):device")
        && near.contains(SIGNATURE)
}

/// PyTorch's part alone, since some of our phrases would be misread as PyTorch's.
pub(super) fn before_our_words(text: Text<'_>) -> Text<'_> {
    Text(text.0.split_once(OPENING).map_or(text.0, |(before, _)| before))
}

pub(super) fn allocator(text: Text<'_>) -> AllocatorKind {
    let signed = text.0.split_once(SIGNATURE).and_then(|(_, rest)| rest.split(')').next());
    match signed.filter(|conf| conf.contains("backend:")) {
        Some(conf) if !conf.contains("backend:compact") => AllocatorKind::VramsimNative,
        Some(conf) if conf.contains("guardblocks:true") => AllocatorKind::Guard,
        Some(_) => AllocatorKind::Compact,
        None if text.0.starts_with(OPENING) => AllocatorKind::VramsimNative,
        None => AllocatorKind::Pytorch,
    }
}

/// Adds what our part of a message says. Returns its breakdown and its largest free block.
pub(super) fn complete(text: Text<'_>, figures: &mut Figures) -> Option<(Breakdown, u64)> {
    let text = Text(&text.0[text.0.find(OPENING)?..]);
    figures.requested = text.after(OPENING).or(figures.requested);
    figures.segment = text.after("needs");
    figures.free = figures.free.or(text.after("thedevicehas"));
    figures.total = figures.total.or(text.after("freeof"));
    figures.limit = figures.limit.or(text.after("passesthe"));
    let parts = Breakdown {
        reserved: text.before("reserved,")?,
        live: text.before("isallocated,")?,
        pending: text.before("waitsforastream")?,
        private_pools: text.before("isfreeinotherpools")?,
        other_streams: text.before("isfreeonotherstreams")?,
        pinned: text.before("isfreeinblocks")?,
        ..Breakdown::default()
    };
    let largest_bytes = text.after("ofatmost")?;
    let unused = [parts.pending, parts.private_pools, parts.other_streams];
    figures.allocated = Some(parts.live);
    figures.unused = Some(unused.into_iter().fold(parts.pinned, u64::saturating_add));
    figures.private_pools = Some(parts.private_pools);
    Some((parts, largest_bytes))
}
