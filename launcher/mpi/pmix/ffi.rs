//! The part of libpmix's server interface that rcx uses. The PMIx standard fixes these layouts.

use std::any::Any;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

pub const SUCCESS: c_int = 0;
/// The work is already done, and no callback will come.
pub const OPERATION_SUCCEEDED: c_int = -157;
pub const ALL_RANKS: u32 = u32::MAX - 1;

pub type Done = unsafe extern "C" fn(status: c_int, context: *mut c_void);
pub type Release = unsafe extern "C" fn(context: *mut c_void);
pub type Gathered =
    unsafe extern "C" fn(c_int, *const u8, usize, *mut c_void, Release, *mut c_void);

/// `pmix_proc_t`
#[repr(C)]
pub struct Process {
    pub namespace: [u8; 256],
    pub rank: u32,
}

/// `pmix_info_t`. Its value is a union of three words.
#[repr(C)]
pub struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    short: u16,
    number: u32,
    pointer: *const c_void,
    _largest: [usize; 3],
}

/// `pmix_data_array_t`
#[repr(C)]
struct Array {
    kind: u16,
    length: usize,
    elements: *const Info,
}

/// `pmix_server_module_t`. What is `None` is reported to clients as not supported.
#[repr(C)]
pub struct Module {
    pub client_connected:
        unsafe extern "C" fn(&Process, *mut c_void, Option<Done>, *mut c_void) -> c_int,
    pub client_finalized:
        unsafe extern "C" fn(&Process, *mut c_void, Option<Done>, *mut c_void) -> c_int,
    pub abort: unsafe extern "C" fn(
        &Process,
        *mut c_void,
        c_int,
        *const c_char,
        *const Process,
        usize,
        Option<Done>,
        *mut c_void,
    ) -> c_int,
    pub fence: unsafe extern "C" fn(
        *const Process,
        usize,
        *const Info,
        usize,
        *const u8,
        usize,
        Gathered,
        *mut c_void,
    ) -> c_int,
    /// With room for those that later versions add.
    pub others: [Option<extern "C" fn()>; 60],
}

pub struct Api {
    pub init: unsafe extern "C" fn(*const Module, *const Info, usize) -> c_int,
    pub node_map: unsafe extern "C" fn(*const c_char, *mut *mut c_char) -> c_int,
    pub rank_map: unsafe extern "C" fn(*const c_char, *mut *mut c_char) -> c_int,
    pub register_job:
        unsafe extern "C" fn(*const u8, c_int, *const Info, usize, Done, *mut c_void) -> c_int,
    pub register_client:
        unsafe extern "C" fn(&Process, u32, u32, *mut c_void, Done, *mut c_void) -> c_int,
    pub client_variables: unsafe extern "C" fn(&Process, *mut *mut *mut c_char) -> c_int,
}

impl Api {
    /// The library stays loaded, since its thread runs until the process exits.
    pub fn load(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: libpmix's initialisers have no preconditions, and each symbol is given the type
        // that pmix_server.h declares. Its plug-ins need its symbols to be global.
        unsafe {
            let library: &Library =
                Box::leak(Box::new(Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL)?));
            Ok(Self {
                init: *library.get(b"PMIx_server_init")?,
                node_map: *library.get(b"PMIx_generate_regex")?,
                rank_map: *library.get(b"PMIx_generate_ppn")?,
                register_job: *library.get(b"PMIx_server_register_nspace")?,
                register_client: *library.get(b"PMIx_server_register_client")?,
                client_variables: *library.get(b"PMIx_server_setup_fork")?,
            })
        }
    }
}

impl Process {
    pub fn new(namespace: &str, rank: u32) -> Self {
        Self { namespace: padded(namespace), rank }
    }
}

/// Attributes, together with the memory that they point into.
#[derive(Default)]
pub struct Attributes {
    pub list: Vec<Info>,
    kept: Vec<Box<dyn Any>>,
}

impl Attributes {
    pub fn flag(&mut self, key: &str, flag: bool) -> &mut Self {
        self.push(key, 1, Data { flag })
    }

    pub fn text(&mut self, key: &str, text: impl Into<Vec<u8>>) -> &mut Self {
        let text = CString::new(text).unwrap_or_default();
        let pointer = text.as_ptr().cast();
        self.kept.push(Box::new(text));
        self.push(key, 3, Data { pointer })
    }

    pub fn short(&mut self, key: &str, short: u16) -> &mut Self {
        self.push(key, 13, Data { short })
    }

    pub fn number(&mut self, key: &str, number: u32) -> &mut Self {
        self.push(key, 14, Data { number })
    }

    pub fn rank(&mut self, key: &str, number: u32) -> &mut Self {
        self.push(key, 40, Data { number })
    }

    pub fn nested(&mut self, key: &str, inner: Self) -> &mut Self {
        // A Vec, whose elements stay where they are when it moves.
        let array =
            vec![Array { kind: 24, length: inner.list.len(), elements: inner.list.as_ptr() }];
        let pointer = array.as_ptr().cast();
        self.kept.push(Box::new((array, inner)));
        self.push(key, 39, Data { pointer })
    }

    /// `kind` is the standard's `pmix_data_type_t` for the data.
    fn push(&mut self, key: &str, kind: u16, data: Data) -> &mut Self {
        self.list.push(Info { key: padded(key), flags: 0, value: Value { kind, data } });
        self
    }
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = [0; N];
    bytes[..text.len()].copy_from_slice(text.as_bytes());
    bytes
}
