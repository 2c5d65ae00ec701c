//! A background thread that runs many small futures, and polls each only when its descriptors or
//! its deadline are ready. The service thread and the rendezvous run on it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Instant;

use super::{BoxFuture, Doorbell, Waiter, Wakers};
use crate::Result;
use crate::base::os::{forks, spawn_thread};

/// Adds tasks to a worker. Running tasks may use it too.
#[derive(Clone, Default)]
pub(crate) struct Spawner(Rc<RefCell<Vec<BoxFuture<'static, ()>>>>);

impl Spawner {
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.0.borrow_mut().push(Box::pin(task));
    }
}

/// The handle through which tasks spawn others and stop their worker.
#[derive(Clone)]
pub(crate) struct Tasks {
    pub(crate) spawner: Spawner,
    control: Arc<Control>,
}

struct Control {
    doorbell: Doorbell,
    stop: AtomicBool,
}

impl Tasks {
    /// Ends the thread and drops every task.
    pub(crate) fn stop(&self) {
        self.control.stop.store(true, Ordering::Release);
    }

    fn run(&self) {
        let waiter = Waiter::new();
        waiter.about_to_sleep.set(true);
        let control = Arc::clone(&self.control);
        self.spawner.spawn(std::future::poll_fn(move |_| {
            control.doorbell.listen();
            std::task::Poll::Pending
        }));
        let mut asleep: Vec<(BoxFuture<'static, ()>, Wakers)> = Vec::new();
        loop {
            let awake = self.spawner.0.take();
            if awake.is_empty() {
                self.wake_some(&mut asleep);
            }
            for mut task in awake {
                let pending = waiter.poll(task.as_mut()).is_pending();
                let wakers = waiter.wakers.take();
                if pending {
                    asleep.push((task, wakers));
                }
            }
            if self.control.stop.load(Ordering::Acquire) {
                // Tasks hold the spawner, so those still in it would keep each other alive.
                drop(self.spawner.0.take());
                return;
            }
        }
    }

    /// Sleeps until some tasks are ready, and queues those.
    fn wake_some(&self, asleep: &mut Vec<(BoxFuture<'static, ()>, Wakers)>) {
        let mut all = Wakers::default();
        for (_, wakers) in asleep.iter() {
            all.descriptors.extend(&wakers.descriptors);
            wakers.deadline.inspect(|&deadline| all.wake_at(deadline));
        }
        all.sleep();
        let now = Instant::now();
        let mut results = all.descriptors.as_slice();
        let woken = asleep.extract_if(.., |(_, wakers)| {
            let own = results.split_off(..wakers.descriptors.len()).unwrap_or_default();
            own.iter().any(|it| it.revents != 0) || wakers.deadline.is_some_and(|it| it <= now)
        });
        self.spawner.0.borrow_mut().extend(woken.map(|(task, _)| task));
    }
}

/// Owns the thread, and stops it when dropped.
pub(crate) struct Worker {
    /// The reference is weak, so that a thread that has ended holds no descriptor.
    control: Weak<Control>,
    thread: Option<JoinHandle<()>>,
    forks: u32,
}

impl Worker {
    pub(crate) fn start(name: &str, begin: impl FnOnce(&Tasks) + Send + 'static) -> Result<Self> {
        let shared = Arc::new(Control { doorbell: Doorbell::new()?, stop: AtomicBool::new(false) });
        let control = Arc::downgrade(&shared);
        let thread = spawn_thread(name, move || {
            let tasks = Tasks { spawner: Spawner::default(), control: shared };
            begin(&tasks);
            tasks.run();
        })?;
        Ok(Self { control, thread: Some(thread), forks: forks() })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.forks != forks() {
            // This is a forked child, and the thread exists only in an ancestor.
            std::mem::forget(thread);
            return;
        }
        if let Some(control) = self.control.upgrade() {
            control.stop.store(true, Ordering::Release);
            control.doorbell.notify();
        }
        let _ = thread.join();
    }
}
