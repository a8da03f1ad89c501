//! The C interface that the shim calls. `vramsim/shim/vramsim.h` declares the same.
//!
//! Each call returns null, or a [`Failure`] that the caller frees. No panic leaves one, and the
//! shim's callbacks let no exception in.
#![allow(unsafe_code, reason = "this module is the boundary with C")]

mod blocks;
mod callbacks;
mod failure;
mod pools;
mod readings;
mod streams;

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use callbacks::Visitor;
use failure::{Failure, Kind, Outcome, contain};
use vramsim_core::{DeviceApi, Error, PoolId, TorchVersion};
use vramsim_gpu::CudaDevice;

use crate::Conf;

type Plugin = crate::TorchAllocator<CudaDevice>;

/// Never dropped, since tensors are freed until the process's last moment.
static PLUGIN: OnceLock<Plugin> = OnceLock::new();

/// Runs a call on the allocator. In the child of a fork its locks may be held, so none is taken.
#[inline]
fn with_plugin(call: impl FnOnce(&Plugin) -> Result<(), Error>) -> Outcome {
    contain(|| {
        let plugin = PLUGIN.get().ok_or_else(|| {
            Failure::new(Kind::Other, "CUDA has not started; call torch.cuda.init() first")
        })?;
        let fail = |error| Failure::of(&error, &plugin.describe(&error));
        if vramsim_has_forked() {
            return Err(fail(Error::Forked));
        }
        call(plugin).map_err(fail)
    })
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Pool(u64, u64);

impl From<Pool> for PoolId {
    fn from(Pool(first, second): Pool) -> Self {
        Self(first, second)
    }
}

impl From<PoolId> for Pool {
    fn from(PoolId(first, second): PoolId) -> Self {
        Self(first, second)
    }
}

/// Text that lasts as long as the call or the record that has it.
#[repr(C)]
#[derive(Clone, Copy)]
struct Text {
    bytes: *const u8,
    length: usize,
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        Self { bytes: text.as_ptr(), length: text.len() }
    }
}

/// Starts the driver and builds the allocator, unless that is done.
///
/// # Safety
///
/// `conf` must be a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn vramsim_start(
    conf: *const c_char,
    torch_major: u16,
    torch_minor: u16,
    warnings: Visitor<Text>,
) -> Outcome {
    fn refuse(error: impl std::fmt::Display) -> Box<Failure> {
        Failure::new(Kind::Other, &format!("vramsim's allocator cannot start: {error}"))
    }
    // SAFETY: the caller promises a C string.
    let conf = unsafe { CStr::from_ptr(conf) };
    contain(|| {
        if PLUGIN.get().is_none() {
            let version = TorchVersion::new(torch_major, torch_minor);
            let conf = Conf::parse(&conf.to_string_lossy(), version).map_err(refuse)?;
            let driver = CudaDevice::new().map_err(refuse)?.with_undeclared_uses();
            let plugin = Plugin::new(driver, conf).map_err(refuse)?;
            for warning in PLUGIN.get_or_init(|| plugin).warnings().map_err(refuse)? {
                warnings.visit(&warning.as_str().into());
            }
        }
        Ok(())
    })
}

/// Whether this is the child of a process whose allocator had started.
#[unsafe(no_mangle)]
extern "C" fn vramsim_has_forked() -> bool {
    PLUGIN.get().is_some_and(|plugin| plugin.core().driver().process_id() != 0)
}
