//! The program's side of NVTX 3, which NVIDIA publishes only as C headers to compile in.
//!
//! A profiler names its library in a variable. That library asks for tables of slots, and puts its
//! own functions in them.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Acquire;

use libloading::Library;
use rcx_runtime::raw::{log, settings};

use super::Profiler;

// The numbers of nvToolsExt.h and nvtxTypes.h.
const VERSION: u16 = 3;
const CALLBACKS_TABLE: u32 = 1;
const VERSION_TABLE: u32 = 3;
/// The size of the callback table of each module, from module 1. Slot 0 of each is unused.
const SLOTS_BY_MODULE: [usize; 6] = [16, 9, 15, 7, 16, 7];
const DOMAINS_MODULE: usize = 5;
const PUSH_SLOT: usize = 4;
const POP_SLOT: usize = 5;
const CREATE_SLOT: usize = 12;
const ASCII: i32 = 1;

type Slot = AtomicPtr<c_void>;
type Initialize = unsafe extern "C" fn(extern "C" fn(u32) -> *const c_void) -> c_int;
type Create = unsafe extern "C" fn(*const c_char) -> usize;
type Push = unsafe extern "C" fn(usize, &Attributes) -> c_int;
type Pop = unsafe extern "C" fn(usize) -> c_int;

/// The callback table of each module, with a null at each end.
static TABLES: LazyLock<[Vec<Option<&'static Slot>>; 6]> = LazyLock::new(|| {
    SLOTS_BY_MODULE.map(|slots| {
        let slot = |index| (1..slots).contains(&index).then(|| &*Box::leak(Box::<Slot>::default()));
        (0..=slots).map(slot).collect()
    })
});

#[repr(C)]
struct Callbacks {
    size: usize,
    get_module: extern "C" fn(c_int, Option<&mut *const c_void>, Option<&mut c_uint>) -> c_int,
}

#[repr(C)]
struct VersionInfo {
    size: usize,
    version: u32,
    reserved: u32,
    set_profilers_version: extern "C" fn(u32),
}

#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    /// A category, a colour and a payload, where zeros mean none.
    unused: [u32; 7],
    message_type: i32,
    message: *const c_char,
}

struct Nvtx {
    domain: usize,
    push: Push,
    pop: Pop,
}

pub(super) fn attach() -> Option<Box<dyn Profiler>> {
    let path = settings::path(&["NVTX_INJECTION64_PATH"])?;
    let warn =
        |error: &_| log::warn(format_args!("NVTX_INJECTION64_PATH gives no ranges: {error}"));
    // SAFETY: the variable names a profiler's library, which is never unloaded. Its entry point and
    // what it puts in these slots have the types that nvtxTypes.h gives them.
    unsafe {
        let library = Box::leak(Box::new(Library::new(path).inspect_err(warn).ok()?));
        let initialize = library.get::<Initialize>(b"InitializeInjectionNvtx2");
        if initialize.inspect_err(warn).ok()?(export_table) == 0 {
            return None;
        }
        let create: Create = filled(CREATE_SLOT)?;
        let (push, pop) = (filled(PUSH_SLOT)?, filled(POP_SLOT)?);
        Some(Box::new(Nvtx { domain: create(c"rcx".as_ptr()), push, pop }))
    }
}

/// # Safety
/// `F` is the type of the function for that slot.
unsafe fn filled<F>(slot: usize) -> Option<F> {
    let function = TABLES[DOMAINS_MODULE - 1][slot]?.load(Acquire);
    // SAFETY: the slot is not null, so it holds a function pointer of type `F`.
    (!function.is_null()).then(|| unsafe { std::mem::transmute_copy(&function) })
}

extern "C" fn export_table(which: u32) -> *const c_void {
    extern "C" fn ignore(_version: u32) {}
    static CALLBACKS: Callbacks = Callbacks { size: size_of::<Callbacks>(), get_module };
    static VERSION_INFO: VersionInfo = VersionInfo {
        size: size_of::<VersionInfo>(),
        version: VERSION as u32,
        reserved: 0,
        set_profilers_version: ignore,
    };
    match which {
        CALLBACKS_TABLE => (&raw const CALLBACKS).cast(),
        VERSION_TABLE => (&raw const VERSION_INFO).cast(),
        _ => ptr::null(),
    }
}

extern "C" fn get_module(
    module: c_int,
    table: Option<&mut *const c_void>,
    slots: Option<&mut c_uint>,
) -> c_int {
    let Some(found) = TABLES.get((module as usize).wrapping_sub(1)) else { return 0 };
    if let Some(table) = table {
        *table = found.as_ptr().cast();
    }
    if let Some(slots) = slots {
        *slots = found.len() as c_uint - 1;
    }
    1
}

impl Profiler for Nvtx {
    fn push(&self, title: &CStr) {
        let attributes = Attributes {
            version: VERSION,
            size: size_of::<Attributes>() as u16,
            unused: [0; 7],
            message_type: ASCII,
            message: title.as_ptr(),
        };
        // SAFETY: the profiler's library is never unloaded, it created this domain, and it copies
        // the attributes before it returns.
        unsafe { (self.push)(self.domain, &attributes) };
    }

    fn pop(&self) {
        // SAFETY: the profiler's library is never unloaded, and it created this domain.
        unsafe { (self.pop)(self.domain) };
    }
}
