//! A caller's side of the rendezvous: it sends the peer info of one or more ranks of its host, and
//! gets every rank's from the root or from its parent in the broadcast tree.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{ControlSocket, Endpoint, Key, Route, Table, TreeParent, UniqueId, dial, netns_id};
use crate::base::wait;
use crate::{Error, ErrorKind, Result};

/// How much longer than its own limit a rank waits, so that it gets the root's error, which names
/// the missing ranks.
const TIME_TO_ANSWER: Duration = Duration::from_secs(5);
/// How long a rank waits for its tree parent before it asks the root instead.
const TIME_TO_FETCH: Duration = Duration::from_secs(10);

/// What a rank joins the rendezvous with. A caller sends a list of them, all of one round.
#[derive(Serialize, Deserialize)]
pub(crate) struct JoinRequest {
    /// The round tells apart the communicators that are created from one ID.
    pub(crate) round: u64,
    pub(crate) rank: u32,
    pub(crate) size: u32,
    /// How long the root waits for the other ranks.
    pub(crate) limit: Option<Duration>,
    /// The rank's entry in the table. A rank that cannot start sends its error instead, so
    /// that the others do not wait for it.
    pub(crate) peer_info: Result<Vec<u8>>,
    /// Where this rank serves as a tree parent, or `None` if it takes no part in the tree.
    pub(crate) source: Option<TreeParent>,
}

/// The root's answer: the parent to get the peer table from, or `None` if the table follows.
pub(super) type Answer = Result<Option<TreeParent>>;
/// A rank's reply after it has asked its parent. If this is false, the root sends the table.
pub(super) type HasPeerInfos = bool;

pub(super) fn route(endpoint: &Endpoint) -> Route {
    if endpoint.netns_id == netns_id() { Route::Local } else { Route::Unknown }
}

pub(crate) struct Joined {
    pub(crate) table: Table,
    /// The parent failed, so the root sent the table.
    pub(crate) has_fallen_back: bool,
}

/// Joins `requests`, of which there is at least one, to the rendezvous that `id` names. `ask`
/// fetches the table from a parent's service thread.
pub(crate) async fn join(
    id: &UniqueId,
    requests: &[JoinRequest],
    ask: impl AsyncFnOnce(ControlSocket) -> io::Result<Table>,
) -> Result<Joined> {
    let (stream, parent) = register(id, requests).await?;
    let has_parent = parent.is_some();
    if let Some(TreeParent { endpoint, key_name }) = parent {
        let key = Key { name: key_name, secret: id.decode()?.0.secret };
        let fetch = async { ask(dial(&endpoint, &key, route(&endpoint)).await.ok()?).await.ok() };
        let table = wait::timeout(TIME_TO_FETCH, fetch).await.flatten();
        // A failed send matters only to a caller that still needs the table, and its read then fails.
        let _ = stream.send(&(table.is_some() as HasPeerInfos)).await;
        if let Some(table) = table {
            return Ok(Joined { table, has_fallen_back: false });
        }
    }
    let table = within(&requests[0], async { Table::receive(&stream).await.map_err(lost) }).await?;
    Ok(Joined { table, has_fallen_back: has_parent })
}

/// Sends the requests, and returns once all ranks have joined.
pub(super) async fn register(
    id: &UniqueId,
    requests: &[JoinRequest],
) -> Result<(ControlSocket, Option<TreeParent>)> {
    let (key, endpoint) = id.decode()?;
    let exchange = async {
        let stream = dial(&endpoint, &key, route(&endpoint)).await.map_err(|cause| {
            let own_fault = |it| Error::system("connect to the rendezvous", it);
            cause.local_cause().map_or_else(|| lost(&cause), own_fault)
        })?;
        stream.send(&requests).await.map_err(lost)?;
        let parent = stream.receive::<Answer>().await.map_err(lost)??;
        Ok((stream, parent))
    };
    within(&requests[0], exchange).await
}

pub(crate) async fn within<T>(
    request: &JoinRequest,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let limit = request.limit.map_or(Duration::MAX, |it| it.saturating_add(TIME_TO_ANSWER));
    wait::timeout(limit, work).await.unwrap_or_else(|| Err(lost("it does not answer")))
}

pub(crate) fn lost(cause: impl Display) -> Error {
    let message = format!(
        "cannot reach the process that made the unique ID ({cause}); it must run until all ranks \
         have joined, an ID serves one communicator, and no firewall may block its port"
    );
    Error::new(ErrorKind::LostPeer, message)
}
