//! The functions that the Python package in `runtime/python` calls. They take only integers and
//! handles, and wrap the Rust API. The package describes arrays and keeps them alive.
//!
//! They are built-in functions of CPython, since a call through `ctypes` costs several microseconds.
//! The package and the library always come from one build, so this interface may change freely.

mod arrays;
mod calls;
mod cpython;
mod handles;
mod lifecycle;

use cpython::{Method, Object, Python};

static METHODS: [Method; 17] = cpython::methods![
    arrays::address,
    arrays::dlpack,
    calls::call,
    calls::post,
    calls::received,
    calls::test,
    calls::wait,
    lifecycle::abort,
    lifecycle::check,
    lifecycle::close,
    lifecycle::join,
    lifecycle::rank,
    lifecycle::set_timeout,
    lifecycle::size,
    lifecycle::split,
    lifecycle::unique_id,
    lifecycle::world,
];

/// Adds the functions to `namespace` as attributes, and returns 0. `errors` is a tuple of the
/// exception classes that [`Python::raise`] lists. Returns -1 if that fails.
///
/// # Safety
/// The calling thread holds the GIL, and both arguments are Python objects.
#[unsafe(no_mangle)]
unsafe extern "C" fn rcxPythonBind(namespace: Object, errors: Object) -> std::ffi::c_int {
    // SAFETY: this thread holds the GIL, and both objects are valid.
    let bound = unsafe { Python::bind(errors).and_then(|it| it.define(namespace, &METHODS)) };
    bound.map_or(-1, |()| 0)
}
