//! The driver's interface as of CUDA 12.0, where cudarc's bindings for later versions differ.
//!
//! A program chooses one version of the bindings for all its crates, and drivers keep old symbols.

use std::ffi::{c_int, c_uint};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUgraph, CUgraphNode, CUresult, CUstream, CUstreamCaptureStatus,
};

macro_rules! symbols {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        /// # Safety
        ///
        /// The driver must be loaded, and the arguments be as it documents.
        #[allow(non_snake_case, reason = "it is the driver's name")]
        pub(crate) unsafe fn $name($($argument: $type),*) -> CUresult {
            type Function = unsafe extern "C" fn($($type),*) -> CUresult;
            static FUNCTION: OnceLock<Option<Function>> = OnceLock::new();
            // SAFETY: the symbol has this type, and cudarc never unloads the library.
            let find = || unsafe {
                sys::culib().get::<Function>(stringify!($name).as_bytes()).ok().map(|found| *found)
            };
            match FUNCTION.get_or_init(find) {
                // SAFETY: the caller answers for the arguments.
                Some(function) => unsafe { function($($argument),*) },
                None => CUresult::CUDA_ERROR_NOT_SUPPORTED,
            }
        }
    )*};
}

symbols! {
    cuCtxCreate_v2(context: *mut CUcontext, flags: c_uint, device: CUdevice);
    cuCtxRecordEvent(context: CUcontext, event: sys::CUevent);
    cuGraphNodeGetDependencies(node: CUgraphNode, nodes: *mut CUgraphNode, count: *mut usize);
    cuStreamGetCaptureInfo_v2(
        stream: CUstream,
        status: *mut CUstreamCaptureStatus,
        id: *mut u64,
        graph: *mut CUgraph,
        nodes: *mut *const CUgraphNode,
        count: *mut usize
    );
}

pub(crate) fn location_of(device: CUdevice) -> sys::CUmemLocation {
    let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int;
    // SAFETY: every version has the kind and then the device, which later ones put in a union.
    unsafe { std::mem::transmute([kind, device]) }
}

pub(crate) fn pool_on(device: CUdevice) -> sys::CUmemPoolProps {
    sys::CUmemPoolProps {
        allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location_of(device),
        // SAFETY: zero is a valid value of every field, and the driver's default for it.
        ..unsafe { std::mem::zeroed() }
    }
}

pub(crate) fn memory_on(device: CUdevice) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location_of(device),
        // SAFETY: zero is a valid value of every field, and the driver's default for it.
        ..unsafe { std::mem::zeroed() }
    }
}
