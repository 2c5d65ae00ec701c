//! Bindings to the part of libpmix's server interface that rcx uses, loaded at run time.

use std::any::Any;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
pub use rcx_runtime::pm::pmix_types::{ALL_RANKS, Info, OPERATION_SUCCEEDED, Process, SUCCESS};
use rcx_runtime::pm::pmix_types::{Array, Data, Value, kind};

pub type Done = unsafe extern "C" fn(status: c_int, context: *mut c_void);
pub type Release = unsafe extern "C" fn(context: *mut c_void);
pub type Gathered =
    unsafe extern "C" fn(c_int, *const u8, usize, *mut c_void, Release, *mut c_void);
pub type Grouped =
    unsafe extern "C" fn(c_int, *mut Info, usize, *mut c_void, Option<Release>, *mut c_void);

/// `pmix_server_module_t`. libpmix reports a `None` callback to clients as not supported.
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
    /// From `direct_modex` to `tool_connected`.
    pub before_log: [Option<extern "C" fn()>; 13],
    pub log: unsafe extern "C" fn(
        &Process,
        *const Info,
        usize,
        *const Info,
        usize,
        Option<Done>,
        *mut c_void,
    ),
    /// From `allocate` to `push_stdin`.
    pub before_group: [Option<extern "C" fn()>; 7],
    pub group: unsafe extern "C" fn(
        c_int,
        *const c_char,
        *const Process,
        usize,
        *const Info,
        usize,
        Grouped,
        *mut c_void,
    ) -> c_int,
    /// The remaining callbacks, with room for those that later versions add.
    pub others: [Option<extern "C" fn()>; 38],
}

pub struct Api {
    pub init: unsafe extern "C" fn(*const Module, *const Info, usize) -> c_int,
    pub node_map: unsafe extern "C" fn(*const c_char, *mut *mut c_char) -> c_int,
    pub rank_map: unsafe extern "C" fn(*const c_char, *mut *mut c_char) -> c_int,
    pub register_job:
        unsafe extern "C" fn(*const u8, c_int, *const Info, usize, Done, *mut c_void) -> c_int,
    pub deregister_job: unsafe extern "C" fn(*const u8, Done, *mut c_void),
    pub register_client:
        unsafe extern "C" fn(&Process, u32, u32, *mut c_void, Done, *mut c_void) -> c_int,
    pub client_variables: unsafe extern "C" fn(&Process, *mut *mut *mut c_char) -> c_int,
    /// `None` before version 4.2.
    pub recent: Option<RecentApi>,
}

#[derive(Clone, Copy)]
pub struct RecentApi {
    pub load_info: unsafe extern "C" fn(*mut Info, *const c_char, *const c_void, u16) -> c_int,
    pub free_value: unsafe extern "C" fn(*mut Value),
    pub pack: unsafe extern "C" fn(*const Process, &mut Buffer, *const Info, i32, u16) -> c_int,
    pub unpack:
        unsafe extern "C" fn(*const Process, &mut Buffer, *mut Info, &mut i32, u16) -> c_int,
    pub parse_cpus: unsafe extern "C" fn(*const c_char, &mut CpuSet) -> c_int,
    pub free_cpus: unsafe extern "C" fn(&mut CpuSet),
    pub locality: unsafe extern "C" fn(&CpuSet, &mut *mut c_char) -> c_int,
}

/// `pmix_data_buffer_t`
#[repr(C)]
#[derive(Default)]
pub struct Buffer {
    pub start: *mut u8,
    pub pack_at: *mut u8,
    pub unpack_at: *mut u8,
    pub capacity: usize,
    pub length: usize,
}

/// `pmix_cpuset_t`
#[repr(C)]
#[derive(Default)]
pub struct CpuSet {
    source: *mut c_char,
    bitmap: *mut c_void,
}

impl Api {
    /// The library stays loaded, since its thread runs until the process exits.
    pub fn load(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: libpmix's initialisers have no preconditions, and each symbol is given the type
        // that pmix_server.h declares. Its plug-ins need its symbols to be global.
        unsafe {
            let library: &Library =
                Box::leak(Box::new(Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL)?));
            let recent = || {
                Some(RecentApi {
                    load_info: *library.get(b"PMIx_Info_load").ok()?,
                    free_value: *library.get(b"PMIx_Value_destruct").ok()?,
                    pack: *library.get(b"PMIx_Data_pack").ok()?,
                    unpack: *library.get(b"PMIx_Data_unpack").ok()?,
                    parse_cpus: *library.get(b"PMIx_Parse_cpuset_string").ok()?,
                    free_cpus: *library.get(b"PMIx_Cpuset_destruct").ok()?,
                    locality: *library.get(b"PMIx_server_generate_locality_string").ok()?,
                })
            };
            Ok(Self {
                recent: recent(),
                init: *library.get(b"PMIx_server_init")?,
                node_map: *library.get(b"PMIx_generate_regex")?,
                rank_map: *library.get(b"PMIx_generate_ppn")?,
                register_job: *library.get(b"PMIx_server_register_nspace")?,
                deregister_job: *library.get(b"PMIx_server_deregister_nspace")?,
                register_client: *library.get(b"PMIx_server_register_client")?,
                client_variables: *library.get(b"PMIx_server_setup_fork")?,
            })
        }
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
        self.push(key, kind::BOOL, Data { flag })
    }

    pub fn text(&mut self, key: &str, text: impl Into<Vec<u8>>) -> &mut Self {
        let text = CString::new(text).unwrap_or_default();
        let pointer = text.as_ptr().cast();
        self.kept.push(Box::new(text));
        self.push(key, kind::STRING, Data { pointer })
    }

    pub fn short(&mut self, key: &str, short: u16) -> &mut Self {
        self.push(key, kind::UINT16, Data { short })
    }

    pub fn number(&mut self, key: &str, number: u32) -> &mut Self {
        self.push(key, kind::UINT32, Data { number })
    }

    pub fn rank(&mut self, key: &str, number: u32) -> &mut Self {
        self.push(key, kind::PROC_RANK, Data { number })
    }

    pub fn nested(&mut self, key: &str, inner: Self) -> &mut Self {
        // A Vec, whose elements stay where they are when it moves.
        let array = vec![Array {
            kind: kind::INFO,
            length: inner.list.len(),
            elements: inner.list.as_ptr().cast(),
        }];
        let pointer = array.as_ptr().cast();
        self.kept.push(Box::new((array, inner)));
        self.push(key, kind::DATA_ARRAY, Data { pointer })
    }

    fn push(&mut self, key: &str, kind: u16, data: Data) -> &mut Self {
        self.list.push(Info::new(key, kind, data));
        self
    }
}
