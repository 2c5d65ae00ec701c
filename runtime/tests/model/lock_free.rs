//! Replaces the library's module of this name with loom's checked types.
//!
//! The protocols live in zeroed memory, which loom's types cannot. So these types keep the real
//! layout, and each address is given one of loom's objects when it is first used.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::collections::BTreeSet;
use std::panic::{self, Location};
use std::rc::Rc;
use std::sync::Once;
use std::sync::atomic::Ordering::{self, AcqRel, Relaxed};

pub const RING_MESSAGES: usize = 2;
pub const RING_BYTES: usize = 256;
pub const SLOT_BYTES: usize = 64;
pub const QUEUE_CELLS: usize = 2;
pub const CELL_BYTES: usize = 64;
const LINE: usize = 64;

pub type Site = &'static Location<'static>;

// Loom runs all threads of a model on the one that started it.
thread_local! {
    static ATOMICS: Pool<loom::sync::atomic::AtomicU64> = const { Pool::new() };
    static CELLS: Pool<loom::cell::UnsafeCell<()>> = const { Pool::new() };
    static ORDERED: RefCell<BTreeSet<Site>> = const { RefCell::new(BTreeSet::new()) };
    static WEAKENED: Cell<Option<Site>> = const { Cell::new(None) };
}

/// Loom objects that are created before any rank starts, because loom counts a creation as a write.
struct Pool<T>(RefCell<Vec<(Option<usize>, Rc<T>)>>);

impl<T: Default> Pool<T> {
    const fn new() -> Self {
        Self(RefCell::new(Vec::new()))
    }

    fn refill(&self, count: usize) {
        self.0.replace((0..count).map(|_| (None, Rc::default())).collect());
    }

    fn at(&self, address: usize) -> Rc<T> {
        let mut objects = self.0.borrow_mut();
        let found = objects.iter_mut().find_map(|(owner, object)| {
            (*owner.get_or_insert(address) == address).then(|| Rc::clone(object))
        });
        found.expect("the pool is too small for this scenario")
    }
}

pub fn begin_execution() {
    ATOMICS.with(|pool| pool.refill(8));
    CELLS.with(|pool| pool.refill(16));
}

/// Returns the source locations at which `scenario` uses an ordering stronger than `Relaxed`.
pub fn ordered_sites(scenario: fn()) -> BTreeSet<Site> {
    ORDERED.take();
    WEAKENED.set(None);
    scenario();
    ORDERED.take()
}

/// Runs the scenario with the ordering at `site` weakened, and returns what it panicked with.
pub fn weakening(site: Site, scenario: fn()) -> std::thread::Result<()> {
    // Printing a backtrace would overflow the small stacks of loom's threads.
    static QUIET: Once = Once::new();
    QUIET.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |it| {
            if WEAKENED.get().is_none() {
                usual(it)
            }
        }));
    });
    WEAKENED.set(Some(site));
    let outcome = panic::catch_unwind(scenario);
    WEAKENED.set(None);
    outcome
}

#[track_caller]
fn effective(ordering: Ordering, weaker: Ordering) -> Ordering {
    let site = Location::caller();
    if ordering != Relaxed {
        ORDERED.with_borrow_mut(|sites| sites.insert(site));
    }
    if WEAKENED.get() == Some(site) { weaker } else { ordering }
}

#[track_caller]
pub fn fence(ordering: Ordering) {
    loom::sync::atomic::fence(effective(ordering, AcqRel));
}

#[repr(transparent)]
pub struct AtomicU64(UnsafeCell<u64>);

impl AtomicU64 {
    fn model(&self) -> Rc<loom::sync::atomic::AtomicU64> {
        ATOMICS.with(|pool| pool.at(self.0.get().addr()))
    }

    #[track_caller]
    pub fn load(&self, ordering: Ordering) -> u64 {
        self.model().load(effective(ordering, Relaxed))
    }

    #[track_caller]
    pub fn store(&self, value: u64, ordering: Ordering) {
        self.model().store(value, effective(ordering, Relaxed));
    }

    #[track_caller]
    pub fn fetch_or(&self, bits: u64, ordering: Ordering) -> u64 {
        self.model().fetch_or(bits, effective(ordering, Relaxed))
    }

    #[track_caller]
    pub fn fetch_and(&self, bits: u64, ordering: Ordering) -> u64 {
        self.model().fetch_and(bits, effective(ordering, Relaxed))
    }
}

#[repr(transparent)]
pub struct Guarded<T>(UnsafeCell<T>);

impl<T: Copy> Guarded<T> {
    pub unsafe fn read(&self) -> T {
        lines(self.0.get().addr(), 1).for_each(|cell| cell.with(|_| ()));
        // SAFETY: only one of the model's threads runs at a time.
        unsafe { self.0.get().read() }
    }

    pub unsafe fn write(&self, value: T) {
        lines(self.0.get().addr(), 1).for_each(|cell| cell.with_mut(|_| ()));
        // SAFETY: only one of the model's threads runs at a time.
        unsafe { self.0.get().write(value) }
    }
}

/// Fills a buffer that a protocol has handed out with `bytes` copies of `mark`.
pub fn fill(start: *mut u8, bytes: usize, mark: u64) {
    lines(start.addr(), bytes).for_each(|cell| cell.with_mut(|_| ()));
    // SAFETY: the protocol's buffer holds `bytes`.
    unsafe { start.write_bytes(mark as u8, bytes) };
}

pub fn expect(start: *const u8, bytes: usize, mark: u64) {
    lines(start.addr(), bytes).for_each(|cell| cell.with(|_| ()));
    // SAFETY: the protocol's message holds `bytes`.
    assert_eq!(unsafe { std::slice::from_raw_parts(start, bytes) }, vec![mark as u8; bytes]);
}

/// Returns a loom cell for each line. That suffices, because two messages that overlap do so in
/// whole lines or start at the same byte.
fn lines(start: usize, bytes: usize) -> impl Iterator<Item = Rc<loom::cell::UnsafeCell<()>>> {
    (start..start + bytes).step_by(LINE).map(|address| CELLS.with(|pool| pool.at(address)))
}
