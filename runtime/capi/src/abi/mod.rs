//! The NCCL and RCCL C ABI. It converts arguments, catches panics and calls the communicator.
//!
//! The headers in `include/` state each function's contract, which its `unsafe` blocks rely on.

#![allow(non_snake_case, reason = "the names are NCCL's")]

/// Defines a function and its `p` twin for profilers. With a `Result` body it returns a result
/// code; with `=> Type` it returns the body's value, and the body must not panic.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {
        export! { $(fn $name($($argument: $type),*) => std::ffi::c_int {
            $crate::abi::status::report(|| $body)
        })* }
    };
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) => $result:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result $body

        const _: () = {
            // The body again, since calling the first name would reach a profiler's wrapper.
            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn twin($($argument: $type),*) -> $result $body
        };
    )*};
}

mod calls;
mod config;
mod groups;
mod handles;
mod lifecycle;
mod memory;
mod msccl;
mod properties;
mod scheduler;
mod status;
mod unsupported;

use rcx_kernels::gpu::Gpu;
use rcx_runtime::raw::settings;
use rcx_runtime::{Error, Result};

/// A program that was written for NCCL may never select a GPU, and then means the first. PyTorch
/// skips selecting that one.
fn default_to_first_gpu() {
    if settings::stands_in_for_vendor() && Gpu::current().is_none() {
        // Without a GPU, calls on host memory still work.
        let _ = Gpu::select(0);
    }
}

/// Writes through a pointer that the caller passed for a result.
///
/// # Safety
/// `target` is null or valid for writing.
unsafe fn store<T>(target: *mut T, value: T) -> Result<()> {
    require(target)?;
    // SAFETY: as the caller promises.
    unsafe { target.write_unaligned(value) };
    Ok(())
}

fn require<T>(pointer: *const T) -> Result<()> {
    match pointer.is_null() {
        true => Err(Error::argument("a pointer that the call needs is null")),
        false => Ok(()),
    }
}

/// # Safety
/// `start` is null or valid for reading `count` elements.
unsafe fn array<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: as the caller promises.
    require(start).map(|()| unsafe { std::slice::from_raw_parts(start, count) })
}
