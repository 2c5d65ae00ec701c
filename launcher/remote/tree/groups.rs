//! Divides the hosts among relays, and connects to each through its relay or else directly.

use std::cell::Cell;
use std::collections::HashMap;
use std::pin::pin;
use std::rc::Rc;

use tokio::sync::{OnceCell, Semaphore, watch};
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::link::Link;
use super::{Sink, Target};
use crate::base::error::Result;
use crate::protocol::{RECONNECT_FOR, heartbeat_interval};
use crate::remote::ssh::{self, Login};
use crate::remote::{Connection, Connector, connect};
use crate::spec::{Host, LaunchMethod, RemoteOptions};

/// A relay tries this many logins first. If all fail, its group does without it.
const FIRST_LOGINS: usize = 3;
/// A host waits for its relay for the host timeout divided by this. The head then tries too.
const PATIENCE_DIVISOR: u32 = 6;
/// A relay that has been silent for this many heartbeat intervals is replaced.
const SILENT_INTERVALS: u32 = 3;
/// How many bytes all relays together keep for hosts that lag. The head keeps them too.
const KEPT_BY_ALL: usize = 512 << 20;
const KEPT_BY_ONE: usize = 64 << 20;

/// The default has no relays.
#[derive(Default)]
pub struct Tree {
    /// By host index.
    members: HashMap<usize, Member>,
}

struct Member {
    group: Rc<Group>,
    /// `None` if the head has to log in itself.
    target: OnceCell<Option<Target>>,
}

struct Group {
    /// The relay's host.
    host: Host,
    /// `None` while the relay starts.
    relay: watch::Sender<Option<Result<Relay>>>,
    /// Has [`FIRST_LOGINS`] permits until one of those has worked.
    logins: Semaphore,
    /// `None` once a login has worked.
    failures: Cell<Option<usize>>,
    was_replaced: Cell<bool>,
    shared: Rc<Shared>,
}

#[derive(Clone)]
struct Relay {
    link: Rc<Link>,
    /// The `ForwardAgent` of the head's login there.
    forwarded_agent: Option<String>,
}

struct Shared {
    options: RemoteOptions,
    most_kept: usize,
    /// Set once the start of any relay has ended. Until then the user may be typing a passphrase.
    is_under_way: watch::Sender<bool>,
}

/// Whether a pool of these hosts has relays. An `--rsh` command may mean something else on another
/// host, so only SSH is relayed.
pub fn is_used(hosts: &[(usize, Host)], options: &RemoteOptions) -> bool {
    matches!(options.method, LaunchMethod::Ssh)
        && eligible(hosts, options).count() > options.tree_above
}

fn eligible<'a>(
    hosts: &'a [(usize, Host)],
    options: &'a RemoteOptions,
) -> impl Iterator<Item = &'a (usize, Host)> {
    hosts.iter().filter(|(_, host)| !options.listeners.iter().any(|it| it.host.is(host)))
}

/// Consecutive groups of near-equal size. With about the square root of the hosts in each, neither
/// the head nor a relay makes more logins than that.
fn groups<T>(hosts: &[T], least_size: usize) -> impl ExactSizeIterator<Item = &[T]> {
    let count = hosts.len().div_ceil(hosts.len().isqrt().max(least_size));
    (0..count).map(move |it| &hosts[it * hosts.len() / count..(it + 1) * hosts.len() / count])
}

impl Tree {
    /// Starts the relays, if there are to be any.
    pub fn start(hosts: &[(usize, Host)], options: &RemoteOptions, connector: &Connector) -> Self {
        if !is_used(hosts, options) {
            return Self::default();
        }
        let hosts: Vec<_> = eligible(hosts, options).collect();
        let groups = groups(&hosts, options.tree_above / 2);
        let shared = Rc::new(Shared {
            options: RemoteOptions { listeners: Vec::new(), ..options.clone() },
            most_kept: (KEPT_BY_ALL / groups.len()).min(KEPT_BY_ONE),
            is_under_way: watch::Sender::new(false),
        });
        let mut members = HashMap::new();
        for hosts in groups {
            let group = Rc::new(Group {
                host: hosts[0].1.clone(),
                relay: watch::Sender::new(None),
                logins: Semaphore::new(FIRST_LOGINS),
                failures: Cell::new(Some(0)),
                was_replaced: Cell::new(false),
                shared: Rc::clone(&shared),
            });
            spawn_local(Rc::clone(&group).start_relay(connector.clone()));
            for (place, (index, _)) in hosts.iter().enumerate() {
                let target = OnceCell::new_with((place == 0).then_some(Some(Target::Own)));
                members.insert(*index, Member { group: Rc::clone(&group), target });
            }
        }
        Self { members }
    }

    /// Starts a host's first agent. Any error is from the head's own login, as without a tree.
    pub async fn connect(
        &self,
        index: usize,
        host: &Host,
        connector: &Connector,
    ) -> Result<Connection<Sink>> {
        let Some(member) = self.members.get(&index) else { return direct(host, connector).await };
        if let Some(Target::Own) = member.target(host, connector).await {
            member.group.relay().await?;
        }
        let connection = Box::pin(member.connect_or_log_in(host, connector)).await;
        let group = &member.group;
        let has_lost_relay =
            || group.relay.borrow().iter().flatten().any(|it| it.is_lost(connector));
        match connection {
            // The host may admit only a relay.
            Err(error) if group.was_replaced.get() || has_lost_relay() => {
                Box::pin(self.reconnect(index, host, &connector.without_prompts()))
                    .await
                    .or(Err(error))
            }
            connection => connection,
        }
    }

    /// After a break or a silence, both ways are tried at once. The head alone could not log in to
    /// thousands of hosts within their leases, and the relay's host may be what was lost.
    pub async fn reconnect(
        &self,
        index: usize,
        host: &Host,
        connector: &Connector,
    ) -> Result<Connection<Sink>> {
        let Some(member) = self.members.get(&index) else { return direct(host, connector).await };
        member.group.replace_lost_relay(connector);
        race(member.connect(host, connector), host, connector).await
    }
}

async fn direct(host: &Host, connector: &Connector) -> Result<Connection<Sink>> {
    let Connection { reader, writer, process } = Box::pin(connect(host, connector)).await?;
    Ok(Connection { reader, writer: Sink::Direct(writer), process })
}

/// The agent that loses is sent nothing, and exits.
async fn race(
    relayed: impl Future<Output = Option<Connection<Sink>>>,
    host: &Host,
    connector: &Connector,
) -> Result<Connection<Sink>> {
    let (mut relayed, mut direct) = (pin!(relayed), pin!(direct(host, connector)));
    let error = tokio::select! {
        connection = &mut relayed => match connection {
            Some(connection) => return Ok(connection),
            None => return direct.await,
        },
        connection = &mut direct => match connection {
            Ok(connection) => return Ok(connection),
            Err(error) => error,
        },
    };
    // The host may admit only the relay. The other half of the time is for another try.
    let limit = connector.timeout.unwrap_or(RECONNECT_FOR) / 2;
    tokio::time::timeout(limit, relayed).await.ok().flatten().ok_or(error)
}

impl Member {
    async fn target(&self, host: &Host, connector: &Connector) -> Option<&Target> {
        let resolve = async || {
            let _permit = connector.shared.permits.acquire().await;
            let login = connector.with_timeout(Box::pin(Login::resolve(host))).await.ok()??;
            Some(Target::Other(host.clone(), Box::new(login)))
        };
        self.target.get_or_init(resolve).await.as_ref()
    }

    /// The head logs in itself if the relay fails or is slow.
    async fn connect_or_log_in(
        &self,
        host: &Host,
        connector: &Connector,
    ) -> Result<Connection<Sink>> {
        let mut relayed = pin!(self.connect(host, connector));
        let patience = async {
            let _ = self.group.shared.is_under_way.subscribe().wait_for(|&it| it).await;
            sleep(connector.timeout.unwrap_or(RECONNECT_FOR) / PATIENCE_DIVISOR).await;
        };
        tokio::select! {
            connection = &mut relayed => match connection {
                Some(connection) => Ok(connection),
                None => direct(host, connector).await,
            },
            () = patience => race(relayed, host, connector).await,
        }
    }

    async fn connect(&self, host: &Host, connector: &Connector) -> Option<Connection<Sink>> {
        let (group, target) = (&self.group, self.target(host, connector).await?);
        let Relay { link, forwarded_agent } = group.relay().await.ok()?;
        let Target::Other(_, login) = target else { return link.open(Target::Own).await };
        // A relay can pass on only the SSH agent that it has been given.
        if login.forwarded_agent.is_some() && login.forwarded_agent != forwarded_agent {
            return None;
        }
        let permit = group.logins.acquire().await.ok()?;
        let connection = link.open(target.clone()).await;
        match (group.failures.get(), &connection) {
            (None, _) => {}
            (Some(_), Some(_)) => {
                group.failures.set(None);
                // The relay has its own limit on logins at once.
                group.logins.add_permits(Semaphore::MAX_PERMITS - FIRST_LOGINS);
            }
            // The relay was lost, which says nothing of its credentials.
            (Some(_), None) if !link.is_open() => {}
            (Some(failures), None) => {
                permit.forget();
                group.failures.set(Some(failures + 1));
                if failures + 1 == FIRST_LOGINS {
                    group.logins.close();
                }
            }
        }
        connection
    }
}

impl Relay {
    fn is_lost(&self, connector: &Connector) -> bool {
        !self.link.works(SILENT_INTERVALS * heartbeat_interval(connector.timeout))
    }
}

impl Group {
    async fn start_relay(self: Rc<Self>, connector: Connector) {
        let (connection, forwarded_agent) = tokio::join!(
            connect(&self.host, &connector),
            connector.with_timeout(ssh::forwarded_agent(&self.host))
        );
        let Shared { options, most_kept, is_under_way } = &*self.shared;
        let relay = connection.map(|connection| Relay {
            link: Rc::new(Link::start(&self.host, connection, options, *most_kept)),
            forwarded_agent: forwarded_agent.ok().flatten(),
        });
        self.relay.send_replace(Some(relay));
        is_under_way.send_replace(true);
    }

    async fn relay(&self) -> Result<Relay> {
        let mut states = self.relay.subscribe();
        let started = states.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        started.expect("this group holds the sender")
    }

    fn replace_lost_relay(self: &Rc<Self>, connector: &Connector) {
        let is_lost = |relay: &Result<Relay>| relay.iter().all(|it| it.is_lost(connector));
        if !self.logins.is_closed() && self.relay.borrow().as_ref().is_some_and(is_lost) {
            self.was_replaced.set(true);
            self.relay.send_replace(None);
            spawn_local(Rc::clone(self).start_relay(connector.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_count_of_hosts_is_divided_evenly_and_in_order() {
        for count in (1..300).chain([12_500, 65_535, 65_536]) {
            let hosts: Vec<usize> = (0..count).collect();
            for least_size in [0, 32] {
                let groups: Vec<_> = groups(&hosts, least_size).collect();
                let sizes = || groups.iter().map(|it| it.len());
                let (least, most) = (sizes().min().unwrap(), sizes().max().unwrap());
                assert!(groups.concat() == hosts && least > 0 && most <= least + 1, "{count}");
                assert!(most <= count.isqrt().max(least_size), "{count}");
                assert!(groups.len() <= count.isqrt() + 2, "{count}");
            }
        }
    }
}
