//! Finds a net plug-in as NCCL and RCCL do, and calls it through one interface for ABI v8 to v12.
//!
//! All those versions have the same functions in the same places, with different arguments.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::LazyLock;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use rcx_kernels::gpu::{Entered, Gpu};

use super::logger::{self, Logger};
use crate::base::os::random_number;
use crate::base::settings;
use crate::topology::BusId;
use crate::transport::GpuMemory;

/// One of the plug-in's objects.
pub(super) type Object = *mut c_void;
/// The 128 bytes that a listener gives its sender.
pub(super) type Handle = [u64; 16];

const VERSIONS: [u32; 5] = [12, 11, 10, 9, 8];
const PREFIXES: [&str; 2] = ["libnccl-net", "librccl-net"];
/// The kinds of memory, as bits of a device's `ptrSupport`.
const HOST_MEMORY: c_int = 1;
const GPU_MEMORY: c_int = 2;
const DMA_BUF: c_int = 4;
/// The only member of `ncclNetCommConfig_t` is a traffic class, and this leaves it to the plug-in.
const NO_TRAFFIC_CLASS: c_int = -1;

/// The index of each function in `ncclNet_t`, whose entry 0 is the name.
#[derive(Clone, Copy, Debug)]
enum Function {
    Init = 1,
    Devices,
    GetProperties,
    Listen,
    Connect,
    Accept,
    RegMr,
    RegMrDmaBuf,
    DeregMr,
    Isend,
    Irecv,
    Iflush,
    Test,
    CloseSend,
    CloseRecv,
    CloseListen,
}

/// The start of `ncclNetProperties_t`, with room for the rest.
#[repr(C)]
#[derive(Default)]
struct Properties {
    name: *const c_char,
    pci_path: *const c_char,
    _guid: u64,
    memory_kinds: c_int,
    _is_global: c_int,
    /// From v9 on `forceFlush`, and then the speed, port, latency, two limits and the device type.
    rest: [c_int; 32],
}

pub(super) struct Nic {
    pub name: String,
    pub bus_id: Option<BusId>,
    pub megabits_per_second: u32,
    pub takes_gpu_addresses: bool,
    pub takes_dma_buf: bool,
    pub forces_flush: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Plugin {
    table: *const *const c_void,
    pub version: u32,
    /// From v11 on, the context that `init` returned.
    context: Object,
    /// The rank's GPU. Plug-ins allocate on the calling thread's GPU, and rcx's own threads have
    /// none.
    pub gpu: Option<Gpu>,
}

// SAFETY: the table never changes, and NCCL too calls a plug-in from several threads.
unsafe impl Send for Plugin {}
// SAFETY: `&self` only reads the table, and plug-ins take calls from several threads at once.
unsafe impl Sync for Plugin {}

/// Calls a function of the plug-in's table. Its C type follows from the arguments' types.
macro_rules! call {
    ($plugin:expr, $function:ident($($value:expr => $type:ty),*)) => {{
        let address = *$plugin.table.add(Function::$function as usize);
        let function: unsafe extern "C" fn($($type),*) -> c_int = std::mem::transmute(address);
        match function($($value),*) {
            0 => Ok(()),
            code => Err(failure(Function::$function, code)),
        }
    }};
}

#[cold]
fn failure(function: Function, code: c_int) -> String {
    let warning = logger::take_warning().map(|it| format!(" ({it})")).unwrap_or_default();
    format!("the plug-in's {function:?} gave error {code}{warning}")
}

/// # Safety
/// The pointer is null or a C string.
unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the pointer is not null here, so it is a NUL-terminated string. It is copied at once.
    let found = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    found.unwrap_or_default().to_string_lossy().into_owned()
}

/// The files to try for one entry of `NCCL_NET_PLUGIN`.
fn file_names(entry: &str) -> Vec<String> {
    let is_file = entry.contains('/') || (entry.starts_with("lib") && entry.ends_with(".so"));
    let by_name = PREFIXES.iter().filter(|_| !is_file).map(|it| format!("{it}-{entry}.so"));
    [entry.to_owned()].into_iter().chain(by_name).collect()
}

impl Plugin {
    /// Returns each plug-in that the user has named or that is installed, or why it did not load.
    pub fn found() -> &'static [Result<Self, String>] {
        static FOUND: LazyLock<Vec<Result<Plugin, String>>> = LazyLock::new(|| {
            let Some(list) = settings::text(&["NCCL_NET_PLUGIN"]) else {
                return Vec::from_iter(Plugin::load(&PREFIXES.map(|it| format!("{it}.so"))));
            };
            let entries = list.split(',').map(str::trim);
            let entries = entries.filter(|it| !it.is_empty() && !it.eq_ignore_ascii_case("none"));
            let missing = |entry| {
                format!(
                    "NCCL_NET_PLUGIN names {entry}, which the loader does not find; check LD_LIBRARY_PATH"
                )
            };
            entries
                .map(|it| Plugin::load(&file_names(it)).unwrap_or_else(|| Err(missing(it))))
                .collect()
        });
        &FOUND
    }

    /// Returns `None` if none of the files exists. A library stays loaded for good.
    fn load(files: &[String]) -> Option<Result<Self, String>> {
        files.iter().find_map(|file| {
            // With lazy binding, a missing function would end the process at its first use.
            //
            // SAFETY: the user or the site has put the library there to be loaded.
            let library = unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) };
            let library = match library.map_err(|it| it.to_string()) {
                Ok(library) => std::mem::ManuallyDrop::new(library),
                Err(cause) if cause.starts_with(&format!("{file}: cannot open shared object")) => {
                    return None;
                }
                Err(cause) => return Some(Err(format!("{file} does not load: {cause}"))),
            };
            let newest = VERSIONS.into_iter().find_map(|version| {
                // SAFETY: a symbol of this name is an `ncclNet_t` of that version.
                let table =
                    *unsafe { library.get(format!("ncclNetPlugin_v{version}").as_bytes()) }.ok()?;
                Some(Self { table, version, context: null_mut(), gpu: None })
            });
            Some(newest.ok_or_else(|| {
                format!("{file} has none of the interfaces v8 to v12; install a newer one")
            }))
        })
    }

    /// Selects the rank's GPU. A failure is ignored, since the plug-in's own call will report it.
    fn enter_gpu(&self) -> Option<Entered> {
        self.gpu?.enter().ok()
    }

    pub fn name(&self) -> String {
        // SAFETY: the table, which is never unloaded, starts with the name: null or a C string.
        unsafe { text((*self.table).cast()) }
    }

    /// Returns the started plug-in, and its devices.
    pub fn start(mut self) -> Result<(Self, Vec<Nic>), String> {
        let _entered = self.enter_gpu();
        let (log, id) = (logger::log as Logger, random_number().map_err(|it| it.to_string())?);
        let (config, mut count) = (Box::leak(Box::new(NO_TRAFFIC_CLASS)), 0);
        let profile = logger::profile as *mut c_void;
        // SAFETY: each arm has the signature of its ABI version, and every output pointer is to a
        // live value of the type that the plug-in writes.
        unsafe {
            match self.version {
                ..10 => call!(self, Init(log => Logger)),
                10 => call!(self, Init(log => Logger, profile => Object)),
                _ => {
                    call!(self, Init(&mut self.context => *mut Object, id => u64, config => *mut c_int, log => Logger, profile => Object))
                }
            }?;
            call!(self, Devices(&mut count => *mut c_int))?;
        }
        // Discard the warnings from start-up, which would explain no later error.
        logger::take_warning();
        match (0..count).map(|it| self.nic(it)).collect::<Result<Vec<_>, _>>()? {
            nics if nics.is_empty() => Err("it finds no device".into()),
            nics => Ok((self, nics)),
        }
    }

    fn nic(&self, device: c_int) -> Result<Nic, String> {
        let mut properties = Properties::default();
        // SAFETY: the struct is larger than any version's, and the plug-in leaves its strings null
        // or pointing to C strings of its own.
        let (name, pci_path) = unsafe {
            call!(self, GetProperties(device => c_int, &mut properties => *mut Properties))?;
            (text(properties.name), text(properties.pci_path))
        };
        let rest = &properties.rest[usize::from(self.version > 8)..];
        if rest[5] != 0 {
            return Err("it needs code in NCCL's own kernels".into());
        }
        let bus_id = Path::new(&pci_path).file_name().and_then(|it| BusId::parse(it.to_str()?));
        let takes = |kind| properties.memory_kinds & kind != 0;
        Ok(Nic {
            name,
            bus_id,
            megabits_per_second: rest[0].try_into().unwrap_or(0),
            takes_gpu_addresses: takes(GPU_MEMORY),
            takes_dma_buf: takes(DMA_BUF) && self.has(Function::RegMrDmaBuf),
            forces_flush: self.version > 8 && properties.rest[0] == 1,
        })
    }

    fn has(&self, function: Function) -> bool {
        // SAFETY: every version's table has this entry, and is never unloaded.
        !unsafe { *self.table.add(function as usize) }.is_null()
    }

    pub fn listen(&self, device: usize) -> Result<(Object, Handle), String> {
        let _entered = self.enter_gpu();
        let (mut listener, mut handle, device) = (null_mut(), Handle::default(), device as c_int);
        // SAFETY: each arm has the signature of its ABI version, and every output pointer is to a
        // live value of the type that the plug-in writes.
        unsafe {
            match self.version {
                ..11 => {
                    call!(self, Listen(device => c_int, &mut handle => *mut Handle, &mut listener => *mut Object))
                }
                _ => {
                    call!(self, Listen(self.context => Object, device => c_int, &mut handle => *mut Handle, &mut listener => *mut Object))
                }
            }?;
        }
        Ok((listener, handle))
    }

    /// Returns null if the connection is not ready yet: call again with the same handle, in which
    /// the plug-in keeps its progress.
    pub fn connect(&self, device: usize, handle: &mut Handle) -> Result<Object, String> {
        let _entered = self.enter_gpu();
        let (mut comm, mut on_gpu, mut config, device) =
            (null_mut(), null_mut(), NO_TRAFFIC_CLASS, device as c_int);
        // SAFETY: each arm has the signature of its ABI version, and every output pointer is to a
        // live value of the type that the plug-in writes.
        unsafe {
            match self.version {
                ..10 => {
                    call!(self, Connect(device => c_int, handle => *mut Handle, &mut comm => *mut Object, &mut on_gpu => *mut Object))
                }
                10 => {
                    call!(self, Connect(device => c_int, &mut config => *mut c_int, handle => *mut Handle, &mut comm => *mut Object, &mut on_gpu => *mut Object))
                }
                _ => {
                    call!(self, Connect(self.context => Object, device => c_int, handle => *mut Handle, &mut comm => *mut Object, &mut on_gpu => *mut Object))
                }
            }?;
        }
        Ok(comm)
    }

    /// Returns null if no connection is ready yet.
    ///
    /// # Safety
    /// The listener is open, and has given no connection yet.
    pub unsafe fn accept(&self, listener: Object) -> Result<Object, String> {
        let _entered = self.enter_gpu();
        let (mut comm, mut on_gpu) = (null_mut(), null_mut());
        // SAFETY: the listener is open and has given no connection yet. The outputs are locals.
        unsafe { call!(self, Accept(listener => Object, &mut comm => *mut Object, &mut on_gpu => *mut Object)) }.map(|()| comm)
    }

    /// # Safety
    /// The connection is open, and the memory outlives the registration.
    pub unsafe fn register(
        &self,
        comm: Object,
        start: *mut u8,
        bytes: usize,
    ) -> Result<Object, String> {
        let _entered = self.enter_gpu();
        let mut region = null_mut();
        // SAFETY: `comm` is open, and `start` has `bytes` of host memory that stay mapped until
        // `close` deregisters them.
        unsafe { call!(self, RegMr(comm => Object, start => *mut u8, bytes => usize, HOST_MEMORY => c_int, &mut region => *mut Object)) }.map(|()| region)
    }

    /// # Safety
    /// The connection is open, and the memory outlives the registration.
    pub unsafe fn register_gpu(&self, comm: Object, memory: &GpuMemory) -> Result<Object, String> {
        let _entered = self.enter_gpu();
        let (start, bytes, mut region) = (memory.address() as *mut u8, memory.bytes(), null_mut());
        // SAFETY: `comm` is open, and the device memory stays allocated until `close` deregisters
        // it. The memory has a dma-buf only if the plug-in has the function for one.
        unsafe {
            match &memory.dma_buf {
                Some(file) => {
                    call!(self, RegMrDmaBuf(comm => Object, start => *mut u8, bytes => usize, GPU_MEMORY => c_int, 0 => u64, file.as_raw_fd() => c_int, &mut region => *mut Object))
                }
                None => {
                    call!(self, RegMr(comm => Object, start => *mut u8, bytes => usize, GPU_MEMORY => c_int, &mut region => *mut Object))
                }
            }?;
        }
        Ok(region)
    }

    /// Makes received bytes visible to the GPU. Returns the request, or null if they are already.
    ///
    /// # Safety
    /// The bytes lie in the region, which is device memory of this connection.
    pub unsafe fn flush(
        &self,
        comm: Object,
        mut region: Object,
        mut start: *mut u8,
        bytes: usize,
    ) -> Result<Object, String> {
        // Some plug-ins flush through the driver.
        let _entered = self.enter_gpu();
        let (mut request, mut size) = (null_mut(), bytes as c_int);
        if self.has(Function::Iflush) {
            // SAFETY: the bytes lie in `region`, which is registered with `comm`. All versions have
            // this signature.
            unsafe {
                call!(self, Iflush(comm => Object, 1 => c_int, &mut start => *mut *mut u8, &mut size => *mut c_int, &mut region => *mut Object, &mut request => *mut Object))
            }?;
        }
        Ok(request)
    }

    /// Returns the request, or null if the plug-in cannot take one yet.
    ///
    /// # Safety
    /// The bytes lie in the region, which is this connection's, and stay unchanged until the
    /// request ends.
    pub unsafe fn send(
        &self,
        comm: Object,
        region: Object,
        start: *mut u8,
        bytes: usize,
    ) -> Result<Object, String> {
        let mut request = null_mut();
        // SAFETY: the bytes lie in `region`, which is registered with `comm`, and nothing writes
        // them until the request ends. Each arm has the signature of its ABI version.
        unsafe {
            match self.version {
                8 => {
                    call!(self, Isend(comm => Object, start => *mut u8, bytes as c_int => c_int, 0 => c_int, region => Object, &mut request => *mut Object))
                }
                9 => {
                    call!(self, Isend(comm => Object, start => *mut u8, bytes => usize, 0 => c_int, region => Object, &mut request => *mut Object))
                }
                _ => {
                    call!(self, Isend(comm => Object, start => *mut u8, bytes => usize, 0 => c_int, region => Object, null_mut() => Object, &mut request => *mut Object))
                }
            }?;
        }
        Ok(request)
    }

    /// Returns the request, or null if the plug-in cannot take one yet.
    ///
    /// # Safety
    /// The bytes lie in the region, which is this connection's, and nothing else uses them until
    /// the request ends.
    pub unsafe fn receive(
        &self,
        comm: Object,
        mut region: Object,
        mut start: *mut u8,
        mut bytes: usize,
    ) -> Result<Object, String> {
        let (mut request, mut tag, mut profiled, mut size) =
            (null_mut(), 0, null_mut(), bytes as c_int);
        // SAFETY: the bytes lie in `region`, which is registered with `comm`, and nothing else uses
        // them until the request ends. Each arm has the signature of its ABI version.
        unsafe {
            match self.version {
                8 => {
                    call!(self, Irecv(comm => Object, 1 => c_int, &mut start => *mut *mut u8, &mut size => *mut c_int, &mut tag => *mut c_int, &mut region => *mut Object, &mut request => *mut Object))
                }
                9 => {
                    call!(self, Irecv(comm => Object, 1 => c_int, &mut start => *mut *mut u8, &mut bytes => *mut usize, &mut tag => *mut c_int, &mut region => *mut Object, &mut request => *mut Object))
                }
                _ => {
                    call!(self, Irecv(comm => Object, 1 => c_int, &mut start => *mut *mut u8, &mut bytes => *mut usize, &mut tag => *mut c_int, &mut region => *mut Object, &mut profiled => *mut Object, &mut request => *mut Object))
                }
            }?;
        }
        Ok(request)
    }

    /// Returns the size of a received message, once the request has ended.
    ///
    /// # Safety
    /// The request has not ended before.
    pub unsafe fn test(&self, request: Object) -> Result<Option<usize>, String> {
        // A plug-in may write one size for each receive that it can group.
        let (mut is_done, mut sizes) = (0, [0; 8]);
        // SAFETY: the request has not ended, so the plug-in has not freed it. The outputs are
        // locals.
        unsafe {
            call!(self, Test(request => Object, &mut is_done => *mut c_int, sizes.as_mut_ptr() => *mut c_int))
        }?;
        Ok((is_done != 0).then_some(sizes[0] as usize))
    }

    /// # Safety
    /// The region is this connection's, and is not used again.
    pub unsafe fn deregister(&self, comm: Object, region: Object) {
        let _entered = self.enter_gpu();
        // SAFETY: `region` is registered with `comm`, which is open.
        let _ = unsafe { call!(self, DeregMr(comm => Object, region => Object)) };
    }

    /// # Safety
    /// Neither the connection nor any request of it is used again.
    pub unsafe fn close(&self, comm: Object, is_send: bool) {
        let _entered = self.enter_gpu();
        // SAFETY: `comm` is open, and is not used after this.
        unsafe {
            let _ = if is_send {
                call!(self, CloseSend(comm => Object))
            } else {
                call!(self, CloseRecv(comm => Object))
            };
        }
    }

    /// # Safety
    /// The listener is not used again.
    pub unsafe fn close_listener(&self, listener: Object) {
        let _entered = self.enter_gpu();
        // SAFETY: the listener came from this plug-in's `listen`, and is not used after this.
        let _ = unsafe { call!(self, CloseListen(listener => Object)) };
    }
}
