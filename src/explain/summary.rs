//! The verdict on a whole input, and what else is worth knowing about a device.

use vramsim_core::Bytes;

use super::log::Form;
use super::oom::Oom;
use super::run::{Device, Growth, Spike};
use crate::job::{AllocatorKind, RequestLog};
use crate::text::{counted, grouped};

/// The verdict on a device, given the failure that matters most there.
pub(super) fn verdict(device: &Device, oom: Option<&Oom>) -> String {
    let failures = counted(device.failures, "request");
    let lead = match oom {
        Some(oom) if oom.survived == Some(false) => return oom.verdict.clone(),
        Some(oom) if !oom.workspace_search => {
            return format!(
                "{} The program caught the error and went on; in all, {failures} failed.",
                oom.verdict
            );
        }
        Some(_) => format!(
            "The job did not run out of memory. {failures} failed, but that was a library such as cuDNN \
             asking for a workspace and settling for less."
        ),
        None if device.events == 0 => return without_history(device),
        None => "No request failed.".to_owned(),
    };
    let (reserved, live) = (Bytes(device.peak_reserved), Bytes(device.peak_live));
    let mut text =
        format!("{lead} At its peak the job reserved {reserved}, and tensors held at most {live}.");
    if let Some(spike) = dominant_spike(device) {
        text = format!("{text} Of that, {} was {}.", Bytes(spike.bytes), spike_name(spike));
    } else {
        text += &largest_waste(device);
    }
    if let Some(growth) = &device.growth {
        text = format!("{text} {}", growth_text(growth));
    }
    text
}

/// The verdict on RMM's log, whose failures are not in the history that was made from it.
pub(super) fn of_request_log(log: RequestLog, device: &Device) -> String {
    let lead =
        log.failures_text().unwrap_or_else(|| "No request failed in this RMM log.".to_owned());
    let (reserved, live) = (Bytes(device.peak_reserved), Bytes(device.peak_live));
    let growth = device.growth.as_ref().map(|growth| format!(" {}", growth_text(growth)));
    format!(
        "{lead} Its blocks need {live} at their peak, for which PyTorch's allocator would reserve \
         {reserved}.{}",
        growth.unwrap_or_default()
    )
}

fn without_history(device: &Device) -> String {
    format!(
        "The snapshot has no history, so it shows no failure and no peak. At the dump the job had \
         reserved {}, and tensors held {}.",
        Bytes(device.peak_reserved),
        Bytes(device.peak_live)
    ) + &largest_waste(device)
}

/// Where most of the rest was, if tensors leave a tenth or more unaccounted for.
fn largest_waste(device: &Device) -> String {
    let parts = device.peak.breakdown;
    let largest = parts
        .parts()
        .into_iter()
        .skip(1)
        .max()
        .filter(|&(bytes, _)| bytes > parts.reserved / 10 && device.peak.exact);
    largest
        .map(|(bytes, name)| format!(" Of the rest, {} was {name}.", Bytes(bytes)))
        .unwrap_or_default()
}

/// The spike that makes most of the peak.
pub(super) fn dominant_spike(device: &Device) -> Option<&Spike> {
    device.spikes.first().filter(|spike| spike.bytes * 2 > device.peak_live)
}

fn spike_name(spike: &Spike) -> String {
    let kind = if spike.benchmark {
        "a workspace for cudnn.benchmark's search"
    } else {
        "a block that was freed at once, probably a workspace"
    };
    format!("{kind} ({})", spike.site)
}

fn growth_text(growth: &Growth) -> String {
    let over =
        growth.steps.map_or_else(|| "the recording".to_owned(), |steps| counted(steps, "step"));
    let most = growth.holders.first().map(|holder| format!(", most of all from {}", holder.site));
    format!(
        "Tensors pile up: {} more over {over}{}.",
        Bytes(growth.bytes),
        most.unwrap_or_default()
    )
}

/// What the patterns of a history suggest doing.
pub(super) fn advice(device: &Device) -> Vec<String> {
    let benchmark = dominant_spike(device).filter(|spike| spike.benchmark).map(|_| {
        "Nothing, unless the GPU is shared: the search takes what is free and gives it back, so a \
         smaller GPU would do. To avoid the spike, set torch.backends.cudnn.benchmark = False."
    });
    let leak = device.growth.as_ref().map(|_| {
        "If those tensors should not last, find what keeps them: often a list of outputs or losses \
         that were not detached."
    });
    benchmark.into_iter().chain(leak).map(str::to_owned).collect()
}

/// What a history cannot say about the failure in the verdict.
pub(super) fn missing_evidence(oom: &Oom) -> Option<String> {
    let figures = &oom.figures;
    match oom.form {
        Form::Native => Some(
            "The message's failure is not in this history: it is from another run or rank, or \
             came after the dump."
                .to_owned(),
        ),
        Form::Snapshot if figures.total.is_none() && figures.limit.is_none() => Some(format!(
            "A snapshot does not show the GPU's size. If that is well over {}, something else held \
             the rest: pass the error text too, to see what.",
            Bytes(figures.reserved()? + figures.free?)
        )),
        _ => None,
    }
}

/// Facts that the verdict leaves out, and the limits of the recording.
pub(super) fn findings(device: &Device, verdict: &str) -> Vec<String> {
    let mut found = Vec::new();
    for spike in device.spikes.iter().take(3).filter(|spike| !verdict.contains(&spike_name(spike)))
    {
        found.push(format!(
            "At event {}, {} was {}.",
            grouped(spike.event as u64),
            Bytes(spike.bytes),
            spike_name(spike)
        ));
    }
    found.extend(device.growth.as_ref().map(growth_text).filter(|text| !verdict.contains(text)));
    found.extend(steps_text(device));
    let stalls = (device.retries as usize).saturating_sub(device.failures);
    if stalls > 0 {
        found.push(format!(
            "{} succeeded only after PyTorch emptied its cache, which stalls the job until the GPU is idle.",
            counted(stalls, "request")
        ));
    }
    if device.recording_cut_short && device.failures > 1 {
        found.push(format!(
            "{} failed earlier, and the program went on.",
            counted(device.failures - 1, "request")
        ));
    }
    if let Some(event) = device.first_divergence {
        found.push(format!(
            "Our allocator first differs from the recording at event {} (see vramsim replay). After it, \
             the totals are right, but the layout is unknown and the remedies are estimates.",
            grouped(event as u64)
        ));
    }
    found.extend(noted_text(device));
    found.extend(device.noted.doubts.iter().cloned());
    if device.recording_cut_short && device.noted.written_at.as_deref() == Some("oom") {
        found.push(
            "The file was written at this failure, and not again: the process was killed or is \
             still running. It may have caught the error."
                .to_owned(),
        );
    }
    if device.starts_mid_run {
        found.push(
            "The history begins mid-run, so nothing is known of the job before that.".to_owned(),
        );
    }
    if !device.has_stacks && !device.request_log {
        found.push(
            "There are no stacks. Record with stacks=\"python\" to see who holds the memory."
                .to_owned(),
        );
    }
    found
}

fn noted_text(device: &Device) -> Option<String> {
    let allocator = (device.allocator != AllocatorKind::Pytorch)
        .then(|| format!("vramsim's allocator with {}", device.conf));
    let parts: Vec<_> = device.noted.summary().into_iter().chain(allocator).collect();
    (!parts.is_empty()).then(|| format!("Noted in the recording: {}.", parts.join(", ")))
}

fn steps_text(device: &Device) -> Option<String> {
    let [first, .., last] = device.steps.as_slice() else { return None };
    let least = device.steps.iter().map(|step| step.peak_live).min()?;
    let most = device.steps.iter().map(|step| step.peak_live).max()?;
    let steps = counted(device.steps.len(), "step");
    let peaks = if most - least > most / 50 {
        format!("Over {steps}, tensors peaked at {} to {} a step", Bytes(least), Bytes(most))
    } else {
        format!("In each of {steps}, tensors peaked at about {}", Bytes(most))
    };
    let grew = last.peak_reserved > first.peak_reserved + first.peak_reserved / 20;
    let (from, to) = (Bytes(first.peak_reserved), Bytes(last.peak_reserved));
    Some(if grew {
        format!("{peaks}, and reserved memory grew from {from} to {to}.")
    } else {
        peaks + "."
    })
}
