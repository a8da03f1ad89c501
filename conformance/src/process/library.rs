//! A shared library that holds an allocator, and is unloaded while its blocks live.
#![allow(unsafe_code, reason = "loading a library is a C interface")]

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStringExt;

use super::exit::last_blocks;
use super::{LIBRARY_VARIABLE, Start, survive};
use crate::Device;
use crate::case::{Fixture, Outcome, Stop, ensure};

/// Blocks that a library made, and the code in that library which frees them.
#[repr(C)]
#[derive(Debug)]
pub struct Lent {
    /// Null if they could not be made.
    blocks: *mut c_void,
    free: unsafe extern "C" fn(*mut c_void),
}

/// Defines the entry point of a `cdylib` for the suite's `dlclose` case. The argument is a function
/// that makes the driver, as for [`run_if_child`](crate::run_if_child).
///
/// Link any shared library that holds an allocator with `-z nodelete`: a block's drop runs the
/// library's code, so that code must outlast `dlclose`. In a build script:
/// `println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete")`.
#[macro_export]
macro_rules! export_library {
    ($start:expr) => {
        /// # Safety
        ///
        /// `settings` must be a C string.
        #[unsafe(no_mangle)]
        #[allow(unsafe_code)]
        pub unsafe extern "C" fn vramsim_lend_blocks(
            settings: *const ::std::ffi::c_char,
        ) -> $crate::library::Lent {
            // SAFETY: the caller passes a C string.
            $crate::library::lend(($start)(), unsafe { ::std::ffi::CStr::from_ptr(settings) })
        }
    };
}

/// The body of the entry point.
pub fn lend(device: Result<Device, String>, settings: &CStr) -> Lent {
    type Blocks = Vec<vramsim_core::Block<crate::tested::TestDevice>>;
    unsafe extern "C" fn free(blocks: *mut c_void) {
        // SAFETY: the pointer is the box that was made below.
        drop(unsafe { Box::from_raw(blocks.cast::<Blocks>()) });
    }
    let fixture = |device| Fixture::new(device, &settings.to_string_lossy());
    let blocks: Outcome<Blocks> =
        device.map_err(Stop::Failed).and_then(fixture).and_then(last_blocks);
    let blocks = blocks.map_or(std::ptr::null_mut(), |blocks| Box::into_raw(Box::new(blocks)));
    Lent { blocks: blocks.cast(), free }
}

pub(super) fn unloaded_under_a_block(_: Start<'_>, settings: &str) -> Outcome {
    let c_string = |bytes| CString::new(bytes).map_err(|error| Stop::Failed(error.to_string()));
    let path = c_string(std::env::var_os(LIBRARY_VARIABLE).unwrap_or_default().into_vec())?;
    let settings = c_string(settings.into())?;
    // SAFETY: the library was made by `export_library`, which fixes the entry point's type. Its
    // code is called after `dlclose` only once it is known to be still loaded.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        if library.is_null() {
            let cause = CStr::from_ptr(libc::dlerror()).to_string_lossy();
            return ensure(false, format_args!("the library cannot be loaded: {cause}"));
        }
        let entry = libc::dlsym(library, c"vramsim_lend_blocks".as_ptr());
        ensure(!entry.is_null(), format_args!("{path:?} was not made with export_library"))?;
        let entry: unsafe extern "C" fn(*const c_char) -> Lent = std::mem::transmute(entry);
        // A thread-local with a destructor would keep the library loaded until its thread ends.
        let lent = std::thread::spawn(move || Sent(entry(settings.as_ptr()))).join();
        let Ok(Sent(lent)) = lent else { return ensure(false, "the library panicked") };
        ensure(!lent.blocks.is_null(), "the library could not allocate")?;
        libc::dlclose(library);
        let is_loaded = !libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD).is_null();
        ensure(is_loaded, "the code that frees its blocks is gone; link it with -z nodelete")?;
        (lent.free)(lent.blocks);
    }
    survive()
}

struct Sent(Lent);

// SAFETY: the pointer owns blocks, which may be freed on any thread.
unsafe impl Send for Sent {}
