//! Maps each `ncclComm_t` to its communicator and to the state that only the C ABI keeps.
//!
//! A handle is a number that is never reused, not an address. So a call that races with an abort on
//! another thread, or uses a destroyed communicator, gets an error instead of freed memory.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

use rcx_runtime::raw::Comm;
use rcx_runtime::{DataType, Error, Factor, Result};

use super::memory::RegisteredBuffer;
use super::scheduler::Scheduler;

static ENTRIES: RwLock<BTreeMap<Handle, Arc<CommEntry>>> = RwLock::new(BTreeMap::new());

thread_local! {
    /// The entry that this thread used last, which spares a small call the table's lock. It has no
    /// destructor, so calls still work from exit handlers, and it keeps no communicator alive.
    static LAST_USED: RefCell<ManuallyDrop<(Handle, Weak<CommEntry>)>> =
        const { RefCell::new(ManuallyDrop::new((Handle::NULL, Weak::new()))) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(super) struct Handle(usize);

pub(super) struct CommEntry {
    pub(super) comm: Arc<Comm>,
    /// The ops from `ncclRedOpCreatePreMulSum`, by number.
    pub(super) ops: Mutex<BTreeMap<i32, (DataType, Factor)>>,
    pub(super) registrations: Mutex<BTreeMap<Handle, RegisteredBuffer>>,
    /// The device memory of the windows for which the program was given null.
    pub(super) null_windows: Mutex<Vec<rcx_runtime::raw::Registration>>,
    /// Whether `ncclCommSuspend` was called more recently than `ncclCommResume`.
    pub(super) is_suspended: AtomicBool,
    /// The MSCCL scheduler plug-in, and the number of this communicator's calls that it has seen.
    pub(super) scheduler: Option<(Arc<Scheduler>, AtomicU64)>,
    /// A running call may keep an entry alive that its handle no longer names.
    is_removed: AtomicBool,
}

impl Handle {
    pub(super) const NULL: Self = Self(0);

    pub(super) fn unique() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        Self(NEXT.fetch_add(16, Ordering::Relaxed))
    }

    pub(super) fn insert(comm: Arc<Comm>) -> Result<Self> {
        let handle = Self::unique();
        let scheduler = Scheduler::shared()?.map(|it| (it, AtomicU64::new(0)));
        let entry = CommEntry {
            comm,
            ops: Mutex::default(),
            registrations: Mutex::default(),
            null_windows: Mutex::default(),
            is_suspended: AtomicBool::new(false),
            scheduler,
            is_removed: AtomicBool::new(false),
        };
        ENTRIES.write().unwrap_or_else(PoisonError::into_inner).insert(handle, Arc::new(entry));
        Ok(handle)
    }

    #[inline]
    pub(super) fn get(self) -> Result<Arc<CommEntry>> {
        let last =
            LAST_USED.with_borrow(|last| if last.0 == self { last.1.upgrade() } else { None });
        last.filter(|it| !it.is_removed.load(Ordering::Acquire)).map_or_else(|| self.look_up(), Ok)
    }

    #[inline(never)]
    fn look_up(self) -> Result<Arc<CommEntry>> {
        let entry = ENTRIES.read().unwrap_or_else(PoisonError::into_inner).get(&self).cloned();
        let entry = entry.ok_or_else(|| self.unknown())?;
        LAST_USED.with_borrow_mut(|last| **last = (self, Arc::downgrade(&entry)));
        Ok(entry)
    }

    pub(super) fn remove(self) -> Result<Arc<CommEntry>> {
        let entry = ENTRIES.write().unwrap_or_else(PoisonError::into_inner).remove(&self);
        entry
            .inspect(|it| it.is_removed.store(true, Ordering::Release))
            .ok_or_else(|| self.unknown())
    }

    #[cold]
    fn unknown(self) -> Error {
        Error::argument(match self {
            Self::NULL => "the communicator is null",
            _ => "the communicator was destroyed or aborted, or another library made it",
        })
    }
}
