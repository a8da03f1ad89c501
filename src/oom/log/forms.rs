//! The messages of PyTorch's allocators, as they read in lower case with the blanks squeezed out.

use std::ops::Range;

use super::{Form, ours};
use crate::caveat::Caveat;
use crate::oom::squeezed::{Text, leading_size};
use crate::oom::{Figures, Oom};

/// Room for a list of a hundred processes.
pub(super) const LONGEST_BYTES: usize = 6000;
/// How far apart two phrases of one message's opening can be.
const OPENING_BYTES: usize = 160;

const OPENINGS: [(&str, Form); 13] = [
    ("cudaoutofmemory", Form::Native),
    ("hipoutofmemory", Form::Native),
    ("xpuoutofmemory", Form::Native),
    ("npuoutofmemory", Form::Native),
    ("musaoutofmemory", Form::Native),
    ("mluoutofmemory", Form::Native),
    ("triedtoallocate", Form::Native),
    (ours::OPENING, Form::Native),
    ("allocationondevice", Form::Async),
    ("failedwithoomondevice", Form::Warning),
    ("mpsbackendoutofmemory", Form::Metal),
    ("defaultcpuallocator:", Form::Host),
    ("outofmemoryerror:", Form::Native),
];

/// The part that each message's opening takes, from `from` on.
pub(super) fn openings(text: &str, from: usize) -> Vec<(Range<usize>, Form)> {
    let mut phrases: Vec<_> = (OPENINGS.iter().filter(|(phrase, _)| text[from..].contains(phrase)))
        .flat_map(|&(phrase, form)| {
            text[from..].match_indices(phrase).map(move |(at, _)| (from + at, phrase, form))
        })
        .collect();
    phrases.sort_by_key(|&(at, ..)| at);
    let mut openings: Vec<(Range<usize>, Form)> = Vec::new();
    let mut previous = "";
    for (at, phrase, form) in phrases {
        let end = at + phrase.len();
        let gap = openings.last().map_or(usize::MAX, |(span, _)| at.saturating_sub(span.end));
        let is_request = phrase == "triedtoallocate";
        match openings.last_mut() {
            Some(last) if previous == "outofmemoryerror:" && gap < 16 => {
                *last = (last.0.start..end, form)
            }
            Some(last) if is_request && previous != phrase && gap < OPENING_BYTES => {
                last.0.end = end
            }
            _ if !is_opening(phrase, &text[..at], &text[end..]) => continue,
            _ => openings.push((at..end, form)),
        }
        previous = phrase;
    }
    openings
}

/// Tells a message from source code in a traceback, and from other programs' words.
fn is_opening(phrase: &str, before: &str, after: &str) -> bool {
    match phrase {
        "triedtoallocate" => leading_size(after).is_some_and(|(_, rest)| {
            let next = rest.trim_start_matches(['.', '(']);
            ["gpu", "mlu"].iter().any(|device| next.starts_with(device)) || rest.len() <= 1
        }),
        ours::OPENING => !ours::follows_pytorchs_words(before),
        "outofmemoryerror:" => ["torch.", "torch.cuda."].iter().any(|module| {
            before.strip_suffix(module).is_some_and(|before| !before.ends_with("except"))
        }),
        "allocationondevice" => {
            after.get(..after.len().min(40)).is_some_and(|near| near.contains("wouldexceed"))
                || before.ends_with("error:")
                || before.ends_with("message:")
                || before.ends_with("processing")
                || before.is_empty()
        }
        _ => !after.starts_with("instr(") && !after.starts_with("notinstr("),
    }
}

pub(super) fn read(form: Form, text: &str) -> Oom {
    let text = Text(text);
    let mut notes = Vec::new();
    let mut figures = match form {
        Form::Async => Figures {
            requested: text.after("requested:"),
            allocated: text.after("currentlyallocated:"),
            total: text.after("devicelimit:"),
            free: text.after("accordingtocuda):"),
            limit: text.after("memoryfraction):"),
            ..Figures::default()
        },
        Form::Warning => Figures {
            requested: text.after("tryingtomap").or(text.after("tryingtoallocate")),
            free: text.number_after("(free:"),
            total: text.number_after("total:"),
            ..Figures::default()
        },
        Form::Metal => Figures {
            requested: text.after("triedtoallocate"),
            allocated: text.after("mpsallocated:"),
            outside_pytorch: text.after("otherallocations:"),
            limit: text.after("maxallowed:"),
            ..Figures::default()
        },
        Form::Host => Figures { requested: text.after("triedtoallocate"), ..Figures::default() },
        _ => native(ours::before_our_words(text), &mut notes),
    };
    let parts = ours::complete(text, &mut figures);
    if text.0.contains("17179869184") {
        notes.push(Caveat::PlaceholderSize);
    }
    let limit = figures.limit.filter(|&limit| figures.total.is_none_or(|total| limit < total));
    let device =
        ["(gpu", ".gpu", "(npu", "ondevice"].iter().find_map(|word| text.number_after(word));
    Oom {
        device: device.and_then(|device| device.try_into().ok()),
        allocator: ours::allocator(text),
        breakdown: parts.map(|(breakdown, _)| breakdown),
        largest_free: parts.map(|(_, largest_bytes)| largest_bytes),
        notes,
        predates_expandable: text.0.contains("alreadyallocated"),
        ..Oom::new(form, None, Figures { limit, ..figures })
    }
}

fn native(text: Text<'_>, notes: &mut Vec<Caveat>) -> Figures {
    let is_absurd = text.0.contains("triedtoallocatemorethan1eb");
    let charged = text.before("isallocatedbypytorch").or(text.before("alreadyallocated"));
    // Despite its wording, this counts the pools' free blocks, and adds them to the allocated.
    let private_pools =
        text.before("allocatedinprivatepools").filter(|&bytes| Some(bytes) <= charged);
    let reserved = text.before("reservedintotal");
    let unallocated = (text.before("isreservedbypytorch").or(text.before("cached)")))
        .or(reserved.zip(charged).map(|(reserved, charged)| reserved.saturating_sub(charged)));
    let mut figures = Figures {
        requested: if is_absurd { Some(1 << 60) } else { text.after("triedtoallocate") },
        total: (text.after("totalcapacityof").or(text.after("totalcapactyof")))
            .or(text.before("totalcapacity")),
        free: text.before("isfree").or(text.before("free;")),
        limit: text.before("allowed;"),
        allocated: charged.map(|bytes| bytes - private_pools.unwrap_or(0)),
        unused: unallocated.map(|bytes| bytes + private_pools.unwrap_or(0)),
        private_pools,
        ..Figures::default()
    };
    let (Some(reserved), Some(total), Some(free)) =
        (figures.reserved(), figures.total, figures.free)
    else {
        return figures;
    };
    // In a container the message cannot tell which listed process is its own, so take the
    // smallest that can hold what was reserved.
    let listed = text.all_before("memoryinuse").filter(|&bytes| bytes >= reserved - reserved / 100);
    let own = text.after("thisprocesshas").or(listed.min());
    if reserved > own.unwrap_or(total).min(total) + total / 50 {
        notes.push(Caveat::ReservedExceedsGpu { reserved });
    }
    figures.outside_pytorch = own.map(|own| own.saturating_sub(reserved));
    figures.other_processes = own.map(|own| total.saturating_sub(free + own));
    figures
}
