//! Replay never panics, hangs or exhausts memory, on true recordings and on damaged ones.
#![no_main]

mod damage;
mod job;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use vramsim_core::TorchVersion;
use vramsim_replay::{Options, replay};

use damage::Damage;
use job::{Conf, DEVICE, Job, Size};

#[derive(Arbitrary, Debug)]
struct Case {
    overrides: Option<Overrides>,
    damage: [Option<Damage>; 4],
    /// Last, so that its calls take the rest of the input.
    job: Job,
}

/// What a user can give on the command line.
#[derive(Arbitrary, Debug)]
struct Overrides {
    conf: Option<Conf>,
    capacity: Option<Size>,
    limit: Option<Size>,
    torch_minor: Option<u8>,
}

impl Overrides {
    fn options(&self) -> Options {
        let mut options = Options::default();
        options.settings = self.conf.as_ref().map(Conf::settings);
        options.capacity_bytes = self.capacity.map(Size::bytes);
        options.limit_bytes = self.limit.map(Size::bytes);
        options.torch_version =
            self.torch_minor.map(|minor| TorchVersion::new(2, u16::from(minor % 16)));
        options
    }
}

fuzz_target!(|case: Case| {
    let mut snapshot = case.job.record();
    case.damage.iter().flatten().for_each(|damage| damage.apply(&mut snapshot));
    let options = case.overrides.as_ref().map(Overrides::options).unwrap_or_default();
    match replay(&snapshot, DEVICE, &options) {
        Ok(Some(outcome)) => assert_eq!(outcome.events, snapshot.history(DEVICE).len()),
        Ok(None) => {}
        Err(error) => vramsim_fuzz::assert_printable(&error),
    }
});
