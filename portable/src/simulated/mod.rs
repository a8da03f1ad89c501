//! The simulated device.

mod races;
mod values;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use races::Races;
use values::Values;
use vramsim_core::device::Workbench;
use vramsim_core::{Allocator, DeviceApi, DeviceId, DeviceStream, Settings};
use vramsim_sim::{Progress, SimDevice};

use crate::device::{Backend, Caller, Work};
use crate::{Cause, Result, Use};

const DEVICE: DeviceId = DeviceId(0);
/// Pieces of work that finish in 100 driver calls. A GPU that stands still shows every race on the
/// path that is taken, and a quick one takes other paths after a query.
const PACES: [u16; 5] = [0, 1, 5, 25, 200];

/// The GPU that [`check`](crate::check) gives a function. It has 80 GiB.
#[derive(Clone, Debug)]
pub struct Simulated {
    allocator: Allocator<SimDevice>,
    state: Arc<Mutex<(Races, Values)>>,
}

impl Simulated {
    pub(crate) fn new(seed: u64, conf: &str) -> Result<Self> {
        let steps_per_100_calls = PACES[(seed % PACES.len() as u64) as usize];
        let sim = SimDevice::builder().seed(seed).vary_addresses(true);
        let sim = sim.progress(Progress::Seeded { steps_per_100_calls }).build();
        let settings = Settings::parse(conf).map_err(vramsim_core::Error::from)?;
        Ok(Self { allocator: Allocator::new(sim, settings)?, state: Arc::default() })
    }

    pub(crate) fn first_race(&self) -> Option<Cause> {
        self.state().0.first.clone()
    }

    fn state(&self) -> MutexGuard<'_, (Races, Values)> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Backend for Simulated {
    type Driver = SimDevice;

    fn allocator(&self) -> (&Allocator<SimDevice>, DeviceId) {
        (&self.allocator, DEVICE)
    }

    fn create_stream(&self) -> Result<DeviceStream> {
        let stream = DEVICE.stream(self.driver()?.create_stream()?);
        self.state().0.streams.push(stream);
        Ok(stream)
    }

    fn submit(&self, stream: DeviceStream, mut work: Work<'_>, caller: Caller) -> Result {
        let (sim, (races, values)) = (self.driver()?, &mut *self.state());
        let uses = match work {
            Work::Zero(only) | Work::Upload(_, only) | Work::Download(only, _) => &[only][..],
            Work::Copy(from, to) => &[from, to],
            Work::Kernel(uses, _) => uses,
        };
        races.launch(sim, stream, uses, caller)?;
        values.apply(&mut work);
        if let Work::Download(..) = work {
            sim.synchronize_stream(stream.stream)?;
        }
        Ok(())
    }

    /// A loop of queries must end, whatever the pace.
    fn after_query(&self) {
        self.allocator.driver().advance(1);
    }

    fn before_free(&self, whole: Use, own: DeviceStream, recorded: &[DeviceStream]) {
        let (races, values) = &mut *self.state();
        values.forget(whole);
        if let Err(error) = races.free(self.allocator.driver(), whole, own, recorded) {
            races.first.get_or_insert(Cause::Error(error.to_string()));
        }
    }
}
