//! A rank's side of the rendezvous: it sends its peer info, and gets every rank's from the root or
//! from its parent in the broadcast tree.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{ControlSocket, Endpoint, Key, Route, TreeParent, UniqueId, dial, netns_id};
use crate::base::{log, wait};
use crate::{Error, ErrorKind, Result};

/// How much longer than its own limit a rank waits, so that it gets the root's error, which names
/// the missing ranks.
const TIME_TO_ANSWER: Duration = Duration::from_secs(5);
/// How long a rank waits for its tree parent before it asks the root instead.
const TIME_TO_FETCH: Duration = Duration::from_secs(10);

/// The message with which a rank joins the rendezvous.
#[derive(Serialize, Deserialize)]
pub(crate) struct JoinRequest {
    /// The round tells apart the communicators that are created from one ID.
    pub(crate) round: u64,
    pub(crate) rank: u32,
    pub(crate) size: u32,
    /// How long the root waits for the other ranks.
    pub(crate) limit: Option<Duration>,
    /// The peer info, encoded with postcard. A rank that cannot start sends its error instead, so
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

/// Joins the rendezvous that `id` names, and returns every rank's peer info in rank order. `ask`
/// fetches the table from a parent's service thread.
pub(crate) async fn join<Info: DeserializeOwned>(
    id: &UniqueId,
    request: &JoinRequest,
    ask: impl AsyncFnOnce(ControlSocket) -> io::Result<Vec<Info>>,
) -> Result<Vec<Info>> {
    let (stream, parent) = register(id, request).await?;
    if let Some(TreeParent { endpoint, key_name }) = parent {
        let key = Key { name: key_name, secret: id.decode()?.0.secret };
        let fetch = async { ask(dial(&endpoint, &key, route(&endpoint)).await.ok()?).await.ok() };
        let peer_infos = wait::timeout(TIME_TO_FETCH, fetch).await.flatten();
        // A failed send matters only to a rank that still needs the table, and its read then fails.
        let _ = stream.send(&(peer_infos.is_some() as HasPeerInfos)).await;
        if let Some(peer_infos) = peer_infos {
            return Ok(peer_infos);
        }
        log::info(format_args!("rank {} falls back on the rendezvous", request.rank));
    }
    within(request, async { stream.receive().await.map_err(lost) }).await
}

/// Sends the request, and returns once all ranks have joined.
pub(super) async fn register(
    id: &UniqueId,
    request: &JoinRequest,
) -> Result<(ControlSocket, Option<TreeParent>)> {
    let (key, endpoint) = id.decode()?;
    let exchange = async {
        let stream = dial(&endpoint, &key, route(&endpoint)).await.map_err(|cause| {
            let own_fault = |it| Error::system("connect to the rendezvous", it);
            cause.local_cause().map_or_else(|| lost(&cause), own_fault)
        })?;
        stream.send(request).await.map_err(lost)?;
        let parent = stream.receive::<Answer>().await.map_err(lost)??;
        Ok((stream, parent))
    };
    within(request, exchange).await
}

async fn within<T>(request: &JoinRequest, work: impl Future<Output = Result<T>>) -> Result<T> {
    let limit = request.limit.map_or(Duration::MAX, |it| it.saturating_add(TIME_TO_ANSWER));
    wait::timeout(limit, work).await.unwrap_or_else(|| Err(lost("it does not answer")))
}

fn lost(cause: impl Display) -> Error {
    let message = format!(
        "cannot reach the process that made the unique ID ({cause}); it must run until all ranks \
         have joined, an ID serves one communicator, and no firewall may block its port"
    );
    Error::new(ErrorKind::LostPeer, message)
}
