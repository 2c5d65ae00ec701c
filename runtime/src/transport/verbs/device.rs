//! Open adapters, their ports, and registered memory. Adapters stay open until the process ends.

use std::ffi::{CStr, c_void};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::resource::{Resource, getrlimit};

use super::abi::{self, Functions, Remote, Sge};
use super::config::Config;
use super::gid::Gid;
use crate::base::os::{Descriptor, SharedMemory, lock};
use crate::topology::RdmaPort;
use crate::transport::monitor::Source;

pub(super) struct Device {
    pub verbs: &'static Functions,
    pub context: *mut abi::Context,
    pub domain: *mut c_void,
    /// By port number.
    is_down: [AtomicBool; 256],
    /// The asynchronous events so far. Any of them may have changed a GID table.
    events: AtomicU64,
    regions: Mutex<Vec<Weak<Region>>>,
}

// SAFETY: libibverbs lets any thread use a context and a protection domain.
unsafe impl Send for Device {}
// SAFETY: libibverbs lets several threads use a context and a protection domain at once, and the
// other fields are immutable, atomic or locked.
unsafe impl Sync for Device {}

/// Describes the failure of a call that has set `errno`.
pub(super) fn failure(attempt: &str) -> String {
    let cause = io::Error::last_os_error();
    let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(libc::RLIM_INFINITY, |it| it.0);
    match cause.raw_os_error() {
        Some(libc::ENOMEM | libc::EPERM) if limit != libc::RLIM_INFINITY => format!(
            "it cannot {attempt} with `ulimit -l` at {} KiB; make that unlimited in limits.conf, \
             for slurmd, or for the container",
            limit >> 10
        ),
        _ => format!("it cannot {attempt}: {cause}"),
    }
}

impl Device {
    pub fn open(verbs: &'static Functions, name: &str) -> Result<Self, String> {
        // SAFETY: the list has `count` devices, and an open device outlives the list.
        unsafe {
            let mut count = 0;
            let list = (verbs.get_device_list)(&mut count);
            if list.is_null() {
                return Err(failure("list the adapters"));
            }
            let is_named = |it: &*mut c_void| {
                CStr::from_ptr((verbs.get_device_name)(*it)).to_bytes() == name.as_bytes()
            };
            let found = (0..count as usize).map(|it| *list.add(it)).find(is_named);
            let context = match found.map(|it| (verbs.open_device)(it)) {
                None => {
                    Err("libibverbs does not list it; install its provider (ibverbs-providers), \
                             and give a container /dev/infiniband"
                        .to_owned())
                }
                Some(context) if context.is_null() => Err(failure("open the adapter")),
                Some(context) => Ok(context),
            };
            (verbs.free_device_list)(list);
            let context = context?;
            let domain = (verbs.alloc_pd)(context);
            if domain.is_null() {
                return Err(failure("make a protection domain"));
            }
            let is_down = [const { AtomicBool::new(false) }; 256];
            let device = Self {
                verbs,
                context,
                domain,
                is_down,
                events: AtomicU64::new(0),
                regions: Mutex::default(),
            };
            fcntl(device.event_file(), FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
                .map_err(|_| failure("watch the adapter"))?;
            Ok(device)
        }
    }

    pub fn event_file(&self) -> BorrowedFd<'_> {
        // SAFETY: the context, which owns the descriptor, is never closed.
        unsafe { BorrowedFd::borrow_raw((*self.context).async_fd) }
    }

    /// Connections that share memory share its registration. That holds the mapping, so its address
    /// cannot be reused meanwhile.
    pub fn register(&self, memory: &Arc<SharedMemory>, access: u32) -> Result<Arc<Region>, String> {
        let start = memory.at::<u8>(0) as u64;
        self.register_range(Arc::clone(memory) as _, (start, memory.bytes()), None, access)
    }

    /// `owner` keeps the range allocated.
    pub fn register_range(
        &self,
        owner: Arc<dyn Send + Sync>,
        (start, bytes): (u64, usize),
        dma_buf: Option<&Descriptor>,
        access: u32,
    ) -> Result<Arc<Region>, String> {
        let mut regions = lock(&self.regions);
        regions.retain(|it| it.strong_count() > 0);
        let mut live = regions.iter().filter_map(Weak::upgrade);
        if let Some(known) = live.find(|it| Arc::ptr_eq(&it.owner, &owner) && it.access == access) {
            return Ok(known);
        }
        let (Functions { reg_mr, reg_mr_iova2, reg_dmabuf_mr, .. }, domain) =
            (self.verbs, self.domain);
        // SAFETY: the `Region` keeps the range's owner until it has deregistered the range.
        let handle = unsafe {
            match (dma_buf.zip(*reg_dmabuf_mr), reg_mr_iova2) {
                (Some((file, register)), _) => {
                    register(domain, 0, bytes, start, file.as_raw_fd(), access)
                }
                (None, Some(register)) => register(domain, start as _, bytes, start, access),
                (None, None) => {
                    reg_mr(domain, start as _, bytes, access & !abi::ACCESS_RELAXED_ORDERING)
                }
            }
        };
        if handle.is_null() {
            return Err(failure("register memory"));
        }
        let region = Arc::new(Region { verbs: self.verbs, handle, access, start, owner });
        regions.push(Arc::downgrade(&region));
        Ok(region)
    }

    /// An adapter that knows dma-buf refuses the descriptor -1, and any other refuses the call.
    pub fn takes_dma_buf(&self) -> bool {
        self.verbs.reg_dmabuf_mr.is_some_and(|register| {
            // SAFETY: without a descriptor the call fails, and touches no memory.
            unsafe { register(self.domain, 0, 0, 0, -1, 0) };
            !matches!(Errno::last(), Errno::EOPNOTSUPP | Errno::EPROTONOSUPPORT)
        })
    }
}

/// Errors of a queue pair also show in its completions, so only the ports' events are kept.
impl Source for Device {
    fn serve(&self, has_event: bool) {
        let mut event = abi::AsyncEvent::default();
        // SAFETY: the call only fills the event, and does not block.
        while has_event && unsafe { (self.verbs.get_async_event)(self.context, &mut event) } == 0 {
            let port = &self.is_down[usize::from(event.element as u8)];
            match event.event_type {
                abi::EVENT_PORT_ERR => port.store(true, Relaxed),
                abi::EVENT_PORT_ACTIVE => port.store(false, Relaxed),
                abi::EVENT_DEVICE_FATAL => {
                    self.is_down.iter().for_each(|it| it.store(true, Relaxed))
                }
                _ => {}
            }
            self.events.fetch_add(1, Relaxed);
            // SAFETY: the event has just been read, and is acknowledged once.
            unsafe { (self.verbs.ack_async_event)(&mut event) };
        }
    }
}

pub(super) struct Region {
    verbs: &'static Functions,
    handle: *mut abi::Mr,
    access: u32,
    pub start: u64,
    owner: Arc<dyn Send + Sync>,
}

// SAFETY: a registration belongs to no thread.
unsafe impl Send for Region {}
// SAFETY: `&self` only reads its keys, which never change.
unsafe impl Sync for Region {}

impl Region {
    pub fn local(&self, range: &Range<usize>) -> Sge {
        // SAFETY: the registration lives as long as `self`.
        let lkey = unsafe { (*self.handle).lkey };
        Sge {
            addr: self.remote().remote_addr + range.start as u64,
            length: range.len() as u32,
            lkey,
        }
    }

    /// Returns the address and key with which a peer writes to the region's start.
    pub fn remote(&self) -> Remote {
        // SAFETY: the registration lives as long as `self`.
        Remote { remote_addr: self.start, rkey: unsafe { (*self.handle).rkey } }
    }

    /// The same for an offset in it.
    pub fn at(&self, offset: usize) -> Remote {
        Remote { remote_addr: self.start + offset as u64, ..self.remote() }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the queue pairs that used it have been destroyed.
        unsafe { (self.verbs.dereg_mr)(self.handle) };
    }
}

/// One port of an adapter.
pub(super) struct Rail {
    pub device: Arc<Device>,
    pub port: RdmaPort,
    /// The chosen GID, with the adapter's count of events at that time.
    gid: Mutex<Option<(u64, Gid)>>,
}

pub(super) const PORT_IS_DOWN: &str = "its port is down; check the cable and the switch";

impl Rail {
    pub fn new(device: Arc<Device>, port: RdmaPort) -> Self {
        Self { device, port, gid: Mutex::default() }
    }

    pub fn has_gone_down(&self) -> bool {
        self.device.is_down[usize::from(self.port.number)].load(Relaxed)
    }

    /// Fails unless the port can be used now.
    pub fn attributes(&self) -> Result<abi::PortAttr, String> {
        let (Self { device, port, .. }, mut attributes) = (self, abi::PortAttr::default());
        // SAFETY: the call only fills the attributes.
        if unsafe { (device.verbs.query_port)(device.context, port.number, &mut attributes) } != 0 {
            return Err(failure("query the port"));
        }
        if attributes.state != abi::PORT_ACTIVE || self.has_gone_down() {
            return Err(PORT_IS_DOWN.into());
        }
        Ok(attributes)
    }

    pub fn query(&self, config: &Config) -> Result<(abi::PortAttr, Gid), String> {
        let (Self { device, port, .. }, attributes) = (self, self.attributes()?);
        let (mut known, events) = (lock(&self.gid), device.events.load(Relaxed));
        let gid = match *known {
            Some((then, gid)) if then == events => gid,
            _ => Gid::choose(&port.directory(), port.is_ethernet(), config)?,
        };
        *known = Some((events, gid));
        Ok((attributes, gid))
    }
}
