//! The few functions of CPython's stable ABI that the binding uses.
//!
//! They are looked up at run time, so librcx.so needs no Python to build or to load. No object's
//! layout is used, so one library serves every version, the free-threaded ones too.

use std::ffi::{CStr, CString, c_char, c_int, c_longlong, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::OnceLock;
use std::time::Duration;

use libloading::os::unix::Library;
use rcx_runtime::{Error, ErrorKind};

const METH_FASTCALL: c_int = 0x80;

/// A `PyObject*`.
pub(super) type Object = *mut c_void;
pub(super) type Result<T> = std::result::Result<T, Failure>;
type Function = unsafe extern "C" fn(Object, *const Object, isize) -> Object;

pub(super) enum Failure {
    Runtime(Error),
    /// An exception is set already.
    Raised,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Runtime(error)
    }
}

/// A `PyMethodDef`.
#[repr(C)]
pub(super) struct Method {
    name: *const c_char,
    function: Function,
    flags: c_int,
    doc: *const c_char,
}

// SAFETY: the pointers are to constants, and CPython only reads a method's definition.
unsafe impl Sync for Method {}

impl Method {
    /// `name` ends with a zero byte.
    pub(super) const fn new(name: &'static str, function: Function) -> Self {
        Self { name: name.as_ptr().cast(), function, flags: METH_FASTCALL, doc: ptr::null() }
    }
}

/// Makes an array of [`Method`]s from functions that take [`Python`] and the call's arguments.
macro_rules! methods {
    ($($module:ident::$name:ident),* $(,)?) => {[$({
        unsafe extern "C" fn function(_: Object, arguments: *const Object, count: isize) -> Object {
            // SAFETY: CPython holds the GIL and passes `count` objects. The package's arguments
            // meet the contract of the function that it calls.
            unsafe { Python::enter(arguments, count, |python, all| $module::$name(python, all)) }
        }
        Method::new(concat!(stringify!($name), "\0"), function)
    }),*]};
}
pub(super) use methods;

/// A `Py_buffer`.
#[repr(C)]
struct Buffer {
    address: *mut c_void,
    rest: [usize; 9],
}

macro_rules! functions {
    ($($name:ident: $type:ty,)*) => {
        #[allow(non_snake_case, reason = "the names are CPython's")]
        struct Api {
            $($name: $type,)*
            is_finalizing: unsafe extern "C" fn() -> c_int,
            /// The address of the tuple of exception classes, which is never freed.
            errors: usize,
        }

        impl Api {
            fn find(errors: Object) -> Option<Self> {
                let process = Library::this();
                // SAFETY: each type is that of the function in CPython's headers, and the
                // interpreter is never unloaded.
                unsafe {
                    let is_finalizing =
                        process.get(b"Py_IsFinalizing").or_else(|_| process.get(b"_Py_IsFinalizing"));
                    Some(Self {
                        $($name: *process.get(stringify!($name).as_bytes()).ok()?,)*
                        is_finalizing: *is_finalizing.ok()?,
                        errors: errors as usize,
                    })
                }
            }
        }
    };
}

functions! {
    Py_BuildValue: unsafe extern "C" fn(*const c_char, ...) -> Object,
    Py_DecRef: unsafe extern "C" fn(Object),
    Py_IncRef: unsafe extern "C" fn(Object),
    PyBuffer_Release: unsafe extern "C" fn(*mut Buffer),
    PyCFunction_NewEx: unsafe extern "C" fn(*const Method, Object, Object) -> Object,
    PyCapsule_GetName: unsafe extern "C" fn(Object) -> *const c_char,
    PyCapsule_GetPointer: unsafe extern "C" fn(Object, *const c_char) -> *mut c_void,
    PyCapsule_New: unsafe extern "C" fn(*mut c_void, *const c_char, unsafe extern "C" fn(Object)) -> Object,
    PyErr_CheckSignals: unsafe extern "C" fn() -> c_int,
    PyErr_Occurred: unsafe extern "C" fn() -> Object,
    PyErr_SetString: unsafe extern "C" fn(Object, *const c_char),
    PyEval_RestoreThread: unsafe extern "C" fn(*mut c_void),
    PyEval_SaveThread: unsafe extern "C" fn() -> *mut c_void,
    PyLong_AsLongLong: unsafe extern "C" fn(Object) -> c_longlong,
    PyLong_FromLongLong: unsafe extern "C" fn(c_longlong) -> Object,
    PyObject_GetBuffer: unsafe extern "C" fn(Object, *mut Buffer, c_int) -> c_int,
    PyObject_SetAttrString: unsafe extern "C" fn(Object, *const c_char, Object) -> c_int,
    PyTuple_GetItem: unsafe extern "C" fn(Object, isize) -> Object,
    PyTuple_New: unsafe extern "C" fn(isize) -> Object,
    PyTuple_SetItem: unsafe extern "C" fn(Object, isize, Object) -> c_int,
}

static API: OnceLock<Api> = OnceLock::new();

/// Proof that this thread holds the GIL. It must not be used inside [`Self::without_gil`].
#[derive(Clone, Copy)]
pub(super) struct Python(&'static Api);

/// An object that CPython has passed to the running function, and keeps alive until that returns.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Argument(Object);

/// What a Python handle owns. The name tells the kinds of handle apart.
pub(super) trait Capsule: Sync + Sized {
    const NAME: &'static CStr;
}

impl Python {
    /// # Safety
    /// This thread holds the GIL, and `errors` is a tuple.
    pub(super) unsafe fn bind(errors: Object) -> Option<Self> {
        let api = Api::find(errors)?;
        // SAFETY: this thread holds the GIL. The reference is never given back.
        unsafe { (api.Py_IncRef)(errors) };
        Some(Self(API.get_or_init(|| api)))
    }

    /// # Safety
    /// `namespace` is a Python object.
    pub(super) unsafe fn define(self, namespace: Object, methods: &'static [Method]) -> Option<()> {
        // SAFETY: this thread holds the GIL, and the definitions and their names live for ever.
        methods.iter().try_for_each(|method| unsafe {
            let function = (self.0.PyCFunction_NewEx)(method, ptr::null_mut(), ptr::null_mut());
            let is_set = !function.is_null()
                && (self.0.PyObject_SetAttrString)(namespace, method.name, function) == 0;
            (self.0.Py_DecRef)(function);
            is_set.then_some(())
        })
    }

    /// Runs a built-in function's body, and turns its error or panic into an exception.
    ///
    /// # Safety
    /// This thread holds the GIL, and `arguments` holds `count` objects.
    #[inline]
    pub(super) unsafe fn enter<const N: usize>(
        arguments: *const Object,
        count: isize,
        body: impl FnOnce(Self, [Argument; N]) -> Result<Object>,
    ) -> Object {
        let python = Self(API.get().expect("the functions are made after the lookup"));
        let result = catch_unwind(AssertUnwindSafe(|| {
            assert_eq!(count as usize, N, "the package passed a wrong number of arguments");
            // SAFETY: there are `N` objects.
            body(python, std::array::from_fn(|index| Argument(unsafe { *arguments.add(index) })))
        }));
        let panicked = || Error::new(ErrorKind::Internal, "rcx panicked; stderr says where");
        match result.unwrap_or_else(|_| Err(panicked().into())) {
            Ok(object) => return object,
            Err(Failure::Runtime(error)) => python.raise(&error),
            Err(Failure::Raised) => {}
        }
        ptr::null_mut()
    }

    /// Sets an exception, of the class at the index below in the package's tuple.
    #[cold]
    pub(super) fn raise(self, error: &Error) {
        let index = match error.kind() {
            ErrorKind::InvalidArgument => 1,
            ErrorKind::Mismatch => 2,
            ErrorKind::LostPeer => 3,
            ErrorKind::Stalled => 4,
            _ => 0,
        };
        let cause =
            if error.kind() == ErrorKind::Stalled { "the timeout has passed: " } else { "" };
        let text =
            CString::new(format!("{cause}{error}").replace('\0', " ")).expect("it has no zero");
        // SAFETY: this thread holds the GIL. A failed lookup has set its own exception.
        unsafe {
            let class = (self.0.PyTuple_GetItem)(self.0.errors as Object, index);
            if !class.is_null() {
                (self.0.PyErr_SetString)(class, text.as_ptr());
            }
        }
    }

    #[inline]
    pub(super) fn integers<const N: usize>(self, arguments: [Argument; N]) -> Result<[i64; N]> {
        let mut values = [0; N];
        for (value, argument) in values.iter_mut().zip(arguments) {
            // SAFETY: this thread holds the GIL, and an argument is alive.
            *value = unsafe { (self.0.PyLong_AsLongLong)(argument.0) };
            // SAFETY: this thread holds the GIL.
            if *value == -1 && unsafe { !(self.0.PyErr_Occurred)().is_null() } {
                return Err(Failure::Raised);
            }
        }
        Ok(values)
    }

    /// Reads a time limit in microseconds. A negative one stands for none.
    pub(super) fn limit(self, argument: Argument) -> Result<Option<Duration>> {
        let [microseconds] = self.integers([argument])?;
        Ok(u64::try_from(microseconds).ok().map(Duration::from_micros))
    }

    #[inline]
    pub(super) fn none(self) -> Object {
        // SAFETY: this thread holds the GIL, and the empty format takes no argument.
        unsafe { (self.0.Py_BuildValue)(c"".as_ptr()) }
    }

    /// Like the other constructors, it returns null with an exception set if memory runs out.
    pub(super) fn integer(self, value: i64) -> Object {
        // SAFETY: this thread holds the GIL.
        unsafe { (self.0.PyLong_FromLongLong)(value) }
    }

    pub(super) fn tuple(self, values: &[i64]) -> Object {
        // SAFETY: this thread holds the GIL. The tuple is new, and takes each item's reference.
        unsafe {
            let tuple = (self.0.PyTuple_New)(values.len() as isize);
            for (index, &value) in (0..).zip(values).filter(|_| !tuple.is_null()) {
                (self.0.PyTuple_SetItem)(tuple, index, self.integer(value));
            }
            tuple
        }
    }

    /// Returns where an object's contiguous buffer starts.
    #[inline]
    pub(super) fn address_of(self, exporter: Argument) -> Result<*mut c_void> {
        let mut buffer = Buffer { address: ptr::null_mut(), rest: [0; 9] };
        // SAFETY: this thread holds the GIL, and the buffer is released only if it was filled.
        unsafe {
            if (self.0.PyObject_GetBuffer)(exporter.0, &mut buffer, 0) != 0 {
                return Err(Failure::Raised);
            }
            let address = buffer.address;
            (self.0.PyBuffer_Release)(&mut buffer);
            Ok(address)
        }
    }

    /// Returns a handle that drops `value` when Python frees it.
    pub(super) fn wrap<T: Capsule>(self, value: T) -> Object {
        unsafe extern "C" fn free<T: Capsule>(capsule: Object) {
            let api = API.get().expect("handles are made after the lookup");
            // SAFETY: CPython calls this once, with the GIL, on the capsule that `wrap` made.
            drop(unsafe {
                Box::from_raw((api.PyCapsule_GetPointer)(capsule, T::NAME.as_ptr()).cast::<T>())
            });
        }
        let pointer = Box::into_raw(Box::new(value)).cast();
        // SAFETY: this thread holds the GIL, and the name lives for ever.
        unsafe { (self.0.PyCapsule_New)(pointer, T::NAME.as_ptr(), free::<T>) }
    }

    #[inline]
    pub(super) fn unwrap<T: Capsule>(self, handle: &Argument) -> Result<&T> {
        // SAFETY: this thread holds the GIL. Only `wrap` makes capsules of this name, and an
        // argument outlives the function that borrows it.
        unsafe { (self.0.PyCapsule_GetPointer)(handle.0, T::NAME.as_ptr()).cast::<T>().as_ref() }
            .ok_or(Failure::Raised)
    }

    /// Returns the name and the pointer of another library's capsule.
    pub(super) fn open_capsule(self, capsule: &Argument) -> Result<(&CStr, *mut c_void)> {
        // SAFETY: this thread holds the GIL, and a name lives as long as its capsule. Without a
        // name, the lookup of the pointer fails and sets an exception.
        unsafe {
            let name = (self.0.PyCapsule_GetName)(capsule.0);
            let name = if name.is_null() { c"?" } else { CStr::from_ptr(name) };
            let pointer = (self.0.PyCapsule_GetPointer)(capsule.0, name.as_ptr());
            if pointer.is_null() { Err(Failure::Raised) } else { Ok((name, pointer)) }
        }
    }

    /// Runs `work` while other Python threads run. It gets a function that runs the pending signal
    /// handlers, and returns true if one has raised an exception. That exception is then the result.
    #[inline]
    pub(super) fn without_gil<T>(
        self,
        work: impl FnOnce(&mut dyn FnMut() -> bool) -> rcx_runtime::Result<T>,
    ) -> Result<T> {
        let mut released = Some(Released::new(self.0));
        let mut has_raised = false;
        let result = work(&mut || {
            released = None;
            // SAFETY: this thread has just taken the GIL again.
            has_raised = has_raised || unsafe { (self.0.PyErr_CheckSignals)() } != 0;
            released = Some(Released::new(self.0));
            has_raised
        });
        if has_raised { Err(Failure::Raised) } else { Ok(result?) }
    }
}

/// Takes the GIL again when it is dropped.
struct Released {
    api: &'static Api,
    thread: *mut c_void,
    is_finalizer: bool,
}

impl Released {
    #[inline]
    fn new(api: &'static Api) -> Self {
        // SAFETY: this thread holds the GIL, since it had a `Python` and has no other `Released`.
        unsafe {
            Self {
                api,
                is_finalizer: (api.is_finalizing)() != 0,
                thread: (api.PyEval_SaveThread)(),
            }
        }
    }
}

impl Drop for Released {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the first function needs no GIL, and `thread` is this thread's saved state.
        unsafe {
            // At exit CPython would end a daemon thread here by unwinding it, which aborts.
            while !self.is_finalizer && (self.api.is_finalizing)() != 0 {
                std::thread::park();
            }
            (self.api.PyEval_RestoreThread)(self.thread);
        }
    }
}
