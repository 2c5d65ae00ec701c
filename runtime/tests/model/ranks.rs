//! Runs ranks as loom's threads, over one piece of zeroed memory.

use std::cell::{OnceCell, UnsafeCell};
use std::rc::Rc;

use loom::thread::{self, Thread};

/// Returns how often a thread is preempted in one execution, unless `LOOM_MAX_PREEMPTIONS` is set.
fn most_preemptions(ranks: usize) -> usize {
    if ranks == 2 { 3 } else { 1 }
}

const MEMORY_BYTES: usize = 4096;

#[repr(C, align(128))]
pub struct Host {
    memory: UnsafeCell<[u8; MEMORY_BYTES]>,
    threads: Vec<OnceCell<Thread>>,
}

impl Host {
    pub fn memory(&self, bytes: usize) -> *mut u8 {
        assert!(bytes <= MEMORY_BYTES);
        self.memory.get().cast()
    }

    pub fn notify(&self, rank: usize) {
        self.threads[rank].get().expect("only a rank that has started can sleep").unpark();
    }
}

/// Polls `check`, and sleeps until notified each time that it finds nothing.
pub fn wait_for<T>(mut check: impl FnMut() -> Option<T>) -> T {
    loop {
        match check() {
            Some(found) => return found,
            None => thread::park(),
        }
    }
}

pub fn check(ranks: usize, body: impl Fn(&Host, usize) + Copy + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(most_preemptions(ranks));
    model.check(move || {
        crate::lock_free::begin_execution();
        let threads = (0..ranks).map(|_| OnceCell::new()).collect();
        let host = Rc::new(Host { memory: UnsafeCell::new([0; MEMORY_BYTES]), threads });
        let run = move |host: Rc<Host>, rank: usize| {
            host.threads[rank].get_or_init(thread::current);
            body(&host, rank);
        };
        for rank in 1..ranks {
            let host = Rc::clone(&host);
            thread::spawn(move || run(host, rank));
        }
        run(host, 0);
    });
}
