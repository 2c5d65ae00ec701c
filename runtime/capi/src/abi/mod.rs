//! The NCCL and RCCL C ABI. Each function converts its arguments, catches panics, and calls the
//! runtime through `rcx_runtime::raw`.
//!
//! A C program is trusted to follow NCCL's API: the `unsafe` blocks rely on its pointers being null
//! or valid for what the function does with them.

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
            // This repeats the body, because calling the plain name would reach a profiler's
            // wrapper.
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

/// Selects GPU 0 for a program that was built for NCCL and has selected none, as the CUDA runtime
/// would. PyTorch skips `cudaSetDevice` for that GPU.
fn default_to_first_gpu() {
    if settings::stands_in_for_vendor() && Gpu::current().is_none() {
        // Without a GPU, calls on host memory still work.
        let _ = Gpu::select(0);
    }
}

/// Writes an output parameter, and fails if it is null.
///
/// # Safety
/// `target` is null or valid for writing.
unsafe fn store<T>(target: *mut T, value: T) -> Result<()> {
    require(target)?;
    // SAFETY: `target` is not null, so it is valid for writing.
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
    // SAFETY: `start` is not null, so it is valid for `count` elements.
    require(start).map(|()| unsafe { std::slice::from_raw_parts(start, count) })
}
