//! The driver's records as of CUDA 12.0, where cudarc's bindings for later versions differ.

use std::ffi::c_int;

use crate::sys::{self, CUdevice};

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

/// What others can do with a page. It must be asked for when the page is made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PageKind {
    pub is_shareable: bool,
    pub is_rdma_capable: bool,
}

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR` or none.
pub(crate) fn handle_type(is_shareable: bool) -> sys::CUmemAllocationHandleType {
    // SAFETY: both numbers are values of the type, which later versions make a struct.
    unsafe { std::mem::transmute(u32::from(is_shareable)) }
}

pub(crate) fn memory_on(device: CUdevice, kind: PageKind) -> sys::CUmemAllocationProp {
    let mut memory = sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: handle_type(kind.is_shareable),
        location: location_of(device),
        // SAFETY: zero is a valid value of every field, and the driver's default for it.
        ..unsafe { std::mem::zeroed() }
    };
    memory.allocFlags.gpuDirectRDMACapable = kind.is_rdma_capable.into();
    memory
}
