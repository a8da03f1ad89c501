//! Why a request failed, judged from the numbers that a message or a snapshot gives.

use derive_more::Display;
use serde::{Deserialize, Serialize};

const MIB: u64 = 1 << 20;
/// What a CUDA context, its libraries and a desktop usually take. Only the excess counts as a cause.
const USUAL_OUTSIDE_BYTES: u64 = 1536 * MIB;
/// Messages round sizes to a hundredth of a GiB, and three of them are added up.
const ROUNDING_BYTES: u64 = 16 * MIB;

/// Why a request failed.
#[derive(
    Clone, Copy, Debug, Default, Deserialize, Display, PartialEq, Eq, PartialOrd, Ord, Serialize,
)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Cause {
    /// The request alone is more than the device has.
    #[display("a request that is too large")]
    TooLarge,
    /// The job's own tensors fill the device.
    #[display("a full GPU")]
    Full,
    /// PyTorch holds enough unused memory, but cannot use it for this request.
    #[display("fragmentation")]
    Fragmentation,
    /// Other processes hold the memory.
    #[display("other processes")]
    OtherProcess,
    /// This process holds it, outside PyTorch's allocator.
    #[display("memory outside PyTorch")]
    OutsidePytorch,
    /// PyTorch's per-process fraction refused the request.
    #[display("the per-process limit")]
    Limit,
    /// A serving engine's share of the GPU is too small for what it was asked to serve.
    #[display("a serving engine's budget")]
    Budget,
    /// What ran out is not the GPU's memory.
    #[display("something other than GPU memory")]
    OtherResource,
    /// By the numbers, the request should have worked.
    #[display("unexplained")]
    Unexplained,
    /// There are too few numbers to tell.
    #[display("too few numbers to tell")]
    #[default]
    Incomplete,
}

/// The numbers of a failure, in bytes. Each is `None` where it is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Figures {
    /// The request. A message gives the size of the segment that it needed.
    pub requested: Option<u64>,
    /// The segment that the request needed, where a snapshot tells the two apart.
    pub segment: Option<u64>,
    /// The device's memory.
    pub total: Option<u64>,
    /// What the driver had free.
    pub free: Option<u64>,
    /// PyTorch's per-process fraction.
    pub limit: Option<u64>,
    /// What tensors held.
    pub allocated: Option<u64>,
    /// What PyTorch had reserved beyond that.
    pub unused: Option<u64>,
    /// The part of `unused` that was in private pools.
    pub private_pools: Option<u64>,
    /// What this process held outside PyTorch's allocator.
    pub outside_pytorch: Option<u64>,
    /// What other processes held.
    pub other_processes: Option<u64>,
}

impl Figures {
    pub(crate) fn reserved(&self) -> Option<u64> {
        Some(self.allocated? + self.unused?)
    }

    fn held(&self) -> u64 {
        self.allocated.unwrap_or(0) + self.unused.unwrap_or(0)
    }

    /// Whether most of the unused memory was in private pools.
    pub(crate) fn is_mostly_in_pools(&self) -> bool {
        self.private_pools.unwrap_or(0) * 2 > self.unused.unwrap_or(0)
    }

    /// How much more the allocator had to reserve for the request.
    pub(crate) fn growth(&self) -> Option<u64> {
        self.segment.or(self.requested)
    }

    /// What neither PyTorch nor the free memory accounts for, where no process is listed.
    pub(crate) fn elsewhere(&self) -> Option<u64> {
        self.allocated.filter(|_| self.other_processes.is_none())?;
        Some(self.total?.saturating_sub(self.free? + self.held()))
    }

    /// How much more the allocator could have reserved.
    pub(crate) fn room(&self) -> Option<u64> {
        let under_limit =
            self.limit.zip(self.allocated).map(|(limit, _)| limit.saturating_sub(self.held()));
        under_limit.into_iter().chain(self.free).min()
    }

    /// How much more room would have let the request through.
    pub(crate) fn short_by(&self) -> Option<u64> {
        self.growth()?.checked_sub(self.room()?).filter(|&bytes| bytes > 0)
    }

    /// The main cause, and the others that played a part.
    pub(crate) fn judge(&self) -> (Cause, Vec<Cause>) {
        let mut causes = self.causes();
        (causes.remove(0), causes)
    }

    fn causes(&self) -> Vec<Cause> {
        let (Some(requested), Some(growth)) = (self.requested, self.growth()) else {
            return vec![Cause::Incomplete];
        };
        let reachable = self.segment.and(self.free).map(|free| free + self.held());
        let device = self.total.or(reachable);
        if requested >= device.map_or(1 << 50, |bytes| bytes.saturating_add(1)) {
            return vec![Cause::TooLarge];
        }
        let (Some(device), Some(free)) = (device, self.free) else {
            return vec![Cause::Incomplete];
        };
        let passes = |&limit: &u64| self.held() + growth + ROUNDING_BYTES > limit;
        let limit = self.limit.filter(passes);
        // The driver's count includes memory that it will not hand out.
        let is_roomy = free >= growth + (device / 50).min(512 * MIB);
        match (limit, self.allocated) {
            (Some(limit), Some(allocated)) if free >= growth => {
                self.under_limit(limit, allocated, requested)
            }
            (Some(_), None) if free >= growth => vec![Cause::Limit],
            // A message that is cut short may have gone on to name a limit.
            (_, None) => vec![Cause::Incomplete],
            _ if is_roomy => vec![Cause::Unexplained],
            _ => {
                let mut causes = self.on_full_device(device, requested.saturating_sub(free));
                causes.extend(limit.map(|_| Cause::Limit));
                causes
            }
        }
    }

    fn under_limit(&self, limit: u64, allocated: u64, requested: u64) -> Vec<Cause> {
        let unused = self.unused.unwrap_or(0);
        if requested > limit {
            vec![Cause::Limit, Cause::TooLarge]
        } else if allocated + requested > limit || unused == 0 {
            vec![Cause::Limit]
        } else if unused >= notable_waste(limit) {
            vec![Cause::Fragmentation, Cause::Limit]
        } else {
            vec![Cause::Limit, Cause::Fragmentation]
        }
    }

    /// Blames the largest holder, other than tensors, that could have made up the shortfall.
    fn on_full_device(&self, device: u64, shortfall: u64) -> Vec<Cause> {
        let usual = USUAL_OUTSIDE_BYTES.min(device / 3);
        let excess = |bytes: Option<u64>| bytes.unwrap_or(0).saturating_sub(usual);
        // cudaMallocAsync's message omits the pool's cached memory, which then looks like another
        // process's.
        let notable_rest = if self.unused.is_some() { device / 10 } else { device / 5 };
        let mut holders = [
            (Cause::Fragmentation, self.unused.unwrap_or(0), notable_waste(device)),
            (Cause::OutsidePytorch, excess(self.outside_pytorch), device / 10),
            (
                Cause::OtherProcess,
                self.other_processes.unwrap_or(0) + excess(self.elsewhere()),
                notable_rest,
            ),
        ];
        holders.sort_by_key(|&(_, bytes, _)| std::cmp::Reverse(bytes));
        let spare: u64 = holders.iter().map(|&(_, bytes, _)| bytes).sum();
        let is_overcommitted = self.allocated.is_some_and(|bytes| bytes > device);
        let main = holders.iter().find(|&&(cause, bytes, notable)| {
            bytes >= notable && (cause != Cause::Fragmentation || bytes >= shortfall)
        });
        let main = main.filter(|_| spare >= shortfall && !is_overcommitted);
        let mut causes = vec![main.map_or(Cause::Full, |&(cause, ..)| cause)];
        for (cause, bytes, notable) in holders {
            let is_enough = bytes >= shortfall.max(notable / 4);
            let matters = is_enough || bytes >= notable && cause != Cause::Fragmentation;
            if matters && cause != causes[0] {
                causes.push(cause);
            }
        }
        let is_ambiguous = self.elsewhere().is_some() && causes.contains(&Cause::OtherProcess);
        causes.extend(is_ambiguous.then_some(Cause::OutsidePytorch));
        causes
    }
}

/// Every allocator wastes a little. Below this, a job is simply at the edge of its memory.
fn notable_waste(bound: u64) -> u64 {
    (bound / 50).clamp((128 * MIB).min(bound / 10), 512 * MIB)
}
