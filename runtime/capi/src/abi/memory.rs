//! Exports `ncclMemAlloc` and the registration of buffers and windows. A communicator's entry owns
//! its registrations, so destroying it ends them.

use std::ffi::c_int;

use rcx_runtime::raw::{HostRegistration, Registration, lock, memory, settings};
use rcx_runtime::{Error, Result};

use super::handles::Handle;
use super::{require, store};

pub(super) struct RegisteredBuffer {
    address: usize,
    /// `None` unless it is device memory that peers can map.
    _on_device: Option<Registration>,
    _on_host: Option<HostRegistration>,
}

/// # Safety
/// `registration` is null or writable.
unsafe fn register(
    handle: Handle,
    buffer: *const u8,
    bytes: usize,
    registration: *mut Handle,
) -> Result<()> {
    let (entry, new) = (handle.get()?, Handle::unique());
    if bytes > 0 {
        require(buffer)?;
    }
    // SAFETY: `registration` is null or writable.
    unsafe { store(registration, new) }?;
    let _on_device = if bytes > 0 { entry.comm.register(buffer, bytes) } else { None };
    let _on_host = if bytes > 0 { entry.comm.register_on_host(buffer, bytes) } else { None };
    let address = buffer as usize;
    lock(&entry.registrations).insert(new, RegisteredBuffer { address, _on_device, _on_host });
    Ok(())
}

fn deregister(handle: Handle, registration: Handle) -> Result<()> {
    match registration == Handle::NULL
        || lock(&handle.get()?.registrations).remove(&registration).is_some()
    {
        true => Ok(()),
        false => Err(unknown_registration()),
    }
}

fn unknown_registration() -> Error {
    Error::argument("the registration is not this communicator's, or has ended")
}

export! {
    fn ncclMemAlloc(buffer: *mut *mut u8, bytes: usize) {
        require(buffer)?;
        super::default_to_first_gpu();
        let start = match bytes {
            0 => std::ptr::null_mut(),
            _ => memory::allocate(bytes)?,
        };
        // SAFETY: `buffer` is an output parameter, so it is writable.
        unsafe { store(buffer, start) }
    }

    fn ncclMemFree(buffer: *mut u8) {
        // SAFETY: a program does not use a buffer that it has freed.
        if !buffer.is_null() && !unsafe { memory::free(buffer) } {
            return Err(Error::argument("the buffer did not come from ncclMemAlloc, or was freed"));
        }
        Ok(())
    }

    fn ncclCommRegister(handle: Handle, buffer: *const u8, bytes: usize, registration: *mut Handle) {
        // SAFETY: `registration` is an output parameter, so it is null or writable.
        unsafe { register(handle, buffer, bytes, registration) }
    }

    fn ncclCommWindowRegister(handle: Handle, buffer: *const u8, bytes: usize, window: *mut Handle, _flags: c_int) {
        if settings::stands_in_for_vendor() {
            // A program built for NCCL passes a window to its kernels as a device pointer. Null
            // is how NCCL tells it that the communicator has no symmetric memory.
            let entry = handle.get()?;
            // SAFETY: `window` is an output parameter, so it is null or writable.
            unsafe { store(window, Handle::NULL) }?;
            let registration = entry.comm.register(buffer, bytes);
            lock(&entry.null_windows).extend(registration);
            return Ok(());
        }
        // SAFETY: `window` is an output parameter, so it is null or writable.
        unsafe { register(handle, buffer, bytes, window) }
    }

    fn ncclCommDeregister(handle: Handle, registration: Handle) {
        deregister(handle, registration)
    }

    fn ncclCommWindowDeregister(handle: Handle, window: Handle) {
        if let (Handle::NULL, Ok(entry)) = (window, handle.get()) {
            // Null does not say which is meant. Ending all is safe, since calls are then staged.
            lock(&entry.null_windows).clear();
        }
        deregister(handle, window)
    }

    fn ncclWinGetUserPtr(handle: Handle, window: Handle, buffer: *mut usize) {
        let entry = handle.get()?;
        let address = match window {
            Handle::NULL => 0,
            _ => lock(&entry.registrations).get(&window).ok_or_else(unknown_registration)?.address,
        };
        // SAFETY: `buffer` is an output parameter, so it is null or writable.
        unsafe { store(buffer, address) }
    }
}
