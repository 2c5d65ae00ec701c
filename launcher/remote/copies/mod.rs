//! The head's side of the loader, which installs rcx on a host that lacks it. The head sends one
//! copy, the other hosts fetch theirs from hosts that have one, and a shared cache is filled once.

mod scheduler;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rcx_loader::{Archive, Order, PEER_TIMEOUT, Reply, Secret};
use rcx_runtime::SocketConfig;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use self::scheduler::{HeadCopy, Supplier};
pub use self::scheduler::{Scheduler, Turn};
use super::deploy::{Binary, Next, Shell};
use super::{ConnectError, Connector};

pub const LOADER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/rcx-loader"));
/// How many of a host's addresses other hosts try.
const MOST_ADDRESSES: usize = 4;

/// What the connections of one pool share.
#[derive(Default)]
pub struct Copies {
    pub scheduler: Arc<Scheduler>,
    /// By their IDs. The lock is held by the host that fills the cache.
    caches: Mutex<HashMap<String, Arc<Mutex<()>>>>,
    /// Kept only while it is being sent.
    archive: Mutex<Weak<Archive>>,
}

/// Why a conversation with a loader ends early.
enum Stop {
    /// The loader has exited, and its shell says what follows.
    Exited,
    Failed(ConnectError),
}

impl From<ConnectError> for Stop {
    fn from(failure: ConnectError) -> Self {
        Self::Failed(failure)
    }
}

/// A loader that has said hello.
pub struct Loader<'a> {
    pub shell: &'a mut Shell,
    pub binary: &'a Arc<Binary>,
    pub connector: &'a Connector,
    pub addresses: Vec<(String, IpAddr)>,
}

impl Loader<'_> {
    /// Returns once the loader has exited, or has been told to.
    pub async fn run(mut self, cache: String) -> Result<(), ConnectError> {
        match self.install_and_serve(cache).await {
            Ok(()) => self.shell.send(Order::Exit.line().as_bytes(), self.connector).await,
            Err(Stop::Exited) => Ok(()),
            Err(Stop::Failed(failure)) => Err(failure),
        }
    }

    async fn install_and_serve(&mut self, cache: String) -> Result<(), Stop> {
        let (connector, copies) = (self.connector, &self.connector.shared.copies);
        let cache = Arc::clone(copies.caches.lock().await.entry(cache).or_default());
        let mut filling = cache.try_lock().ok();
        if filling.is_none() {
            // If that host fails, or only has a clone of this cache, the rest do not queue again.
            drop(cache.lock().await);
        }
        if self.ask(Order::Look).await? == Reply::Installed {
            connector.turn.end();
            return Ok(());
        }
        let (seed, has_archive) = self.obtain().await?;
        // The map and this host have a reference each.
        if filling.is_some() && Arc::strong_count(&cache) > 2 {
            self.ask(Order::Unpack).await?;
        }
        filling.take();
        connector.turn.end();
        if !has_archive || !copies.scheduler.needs_source() {
            return Ok(());
        }
        let (token, SocketConfig { ports, .. }) = (secret()?, &connector.shared.network);
        let chosen = connector.shared.network.choose(self.addresses.clone(), |_| None);
        let addresses = chosen.into_iter().flatten().take(MOST_ADDRESSES).collect();
        let order = Order::Listen { token, ports: ports.clone().unwrap_or(0..=0), addresses };
        if let Reply::Listening(addresses) = self.ask(order).await? {
            let source = copies.scheduler.add_source(token, addresses);
            drop(seed);
            source.serve().await;
        }
        Ok(())
    }

    /// Has the binary installed. Returns the head's copy if this host got one, since others wait
    /// for as long as that is held, and whether the loader has kept the archive.
    async fn obtain(&mut self) -> Result<(Option<HeadCopy>, bool), Stop> {
        let (scheduler, key) = (&self.connector.shared.copies.scheduler, self.binary.secret);
        let copy = match scheduler.supplier().await {
            Supplier::Head(copy) => copy,
            Supplier::Host(fetch) => {
                // An address that this host has too, such as Docker's bridge, would lead back here.
                let mut addresses = fetch.addresses.clone();
                addresses.retain(|it| self.addresses.iter().all(|(_, own)| *own != it.ip()));
                let keeps = scheduler.needs_source();
                let order = Order::Fetch { key, keeps, token: fetch.token, addresses };
                if self.ask(order).await? == Reply::Installed {
                    fetch.succeeded();
                    return Ok((None, keeps));
                }
                fetch.failed()
            }
        };
        let archive = self.archive().await?;
        self.shell.send(Order::Receive { key }.line().as_bytes(), self.connector).await?;
        for piece in archive.pieces() {
            self.shell.send(piece, self.connector).await?;
            copy.note_progress();
        }
        match self.reply(Duration::ZERO, || copy.note_progress()).await? {
            Reply::Installed => Ok((Some(copy), true)),
            _ => Err(Stop::Failed(ConnectError::Final(
                "rcx's binary was damaged on its way there.\n\
                 Check that your start-up files and any --rsh command pass input on unchanged."
                    .into(),
            ))),
        }
    }

    async fn archive(&self) -> Result<Arc<Archive>, ConnectError> {
        let mut kept = self.connector.shared.copies.archive.lock().await;
        if let Some(archive) = kept.upgrade() {
            return Ok(archive);
        }
        let binary = Arc::clone(self.binary);
        let seal = move || binary.contents().map(|it| Archive::seal(&it, &binary.secret));
        let sealed = async { spawn_blocking(seal).await? }.await;
        let archive = Arc::new(sealed.map_err(Binary::unreadable)?);
        *kept = Arc::downgrade(&archive);
        Ok(archive)
    }

    async fn ask(&mut self, order: Order) -> Result<Reply, Stop> {
        self.shell.send(order.line().as_bytes(), self.connector).await?;
        // A source that does not answer must not count against this host.
        let extra =
            if matches!(order, Order::Fetch { .. }) { PEER_TIMEOUT } else { Duration::ZERO };
        self.reply(extra, || {}).await
    }

    /// Waits for the host timeout and `extra` without progress.
    async fn reply(&mut self, extra: Duration, on_progress: impl Fn()) -> Result<Reply, Stop> {
        let timeout = self.connector.timeout.map(|it| it.saturating_add(extra));
        let connector = Connector { timeout, ..self.connector.clone() };
        loop {
            match self.shell.next(&connector).await? {
                Next::Loader(Reply::Progress) => on_progress(),
                Next::Loader(reply) if reply != Reply::NoRoom => return Ok(reply),
                // After any other end of its loader, deploy.sh exits too, so no line is lost here.
                _ => return Err(Stop::Exited),
            }
        }
    }
}

pub fn secret() -> Result<Secret, ConnectError> {
    let mut secret = Secret::default();
    getrandom::fill(&mut secret)
        .map_err(|error| ConnectError::Final(format!("cannot make a secret: {error}")))?;
    Ok(secret)
}
