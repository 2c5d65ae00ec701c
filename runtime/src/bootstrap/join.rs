//! A rank's side of the rendezvous.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Endpoint, Key, Route, Source, Stream, UniqueId, dial, machine};
use crate::base::{log, wait};
use crate::{Error, ErrorKind, Result};

/// A rendezvous that answers at all answers within this time after a rank's own limit.
const TIME_TO_ANSWER: Duration = Duration::from_secs(5);
/// For getting the cards from another rank, before the rendezvous is asked after all.
const TIME_TO_FETCH: Duration = Duration::from_secs(10);

/// What a rank tells the rendezvous.
#[derive(Serialize, Deserialize)]
pub(crate) struct Application {
    /// Tells apart the communicators that are made from one ID.
    pub(crate) round: u64,
    pub(crate) rank: u32,
    pub(crate) size: u32,
    /// How long to wait for the others.
    pub(crate) limit: Option<Duration>,
    /// In postcard's form. A rank that cannot start comes to say why, or the others would wait.
    pub(crate) card: Result<Vec<u8>>,
    /// `None` if it can neither pass the cards on nor get them from another rank.
    pub(crate) source: Option<Source>,
}

/// The rank from which to get the cards. With `None` they follow.
pub(super) type Answer = Result<Option<Source>>;
/// What a rank replies to a source. If it is false, the cards follow.
pub(super) type HasCards = bool;

pub(super) fn route(endpoint: &Endpoint) -> Route {
    if endpoint.machine == machine() { Route::Local } else { Route::Unknown }
}

/// Applies at the rendezvous that `id` names, and returns every rank's card in rank order. `ask`
/// gets them from another rank's service thread.
pub(crate) async fn join<Card: DeserializeOwned>(
    id: &UniqueId,
    application: &Application,
    ask: impl AsyncFnOnce(Stream) -> io::Result<Vec<Card>>,
) -> Result<Vec<Card>> {
    let (stream, source) = apply(id, application).await?;
    if let Some(Source { endpoint, key_name }) = source {
        let key = Key { name: key_name, secret: id.decode()?.0.secret };
        let fetch = async { ask(dial(&endpoint, &key, route(&endpoint)).await.ok()?).await.ok() };
        let cards = wait::timeout(TIME_TO_FETCH, fetch).await.flatten();
        // If the rendezvous has gone, that matters only to a rank that must still read from it.
        let _ = stream.send(&(cards.is_some() as HasCards)).await;
        if let Some(cards) = cards {
            return Ok(cards);
        }
        log::info(format_args!("rank {} falls back on the rendezvous", application.rank));
    }
    within(application, async { stream.receive().await.map_err(lost) }).await
}

/// Returns once all ranks have come.
pub(super) async fn apply(
    id: &UniqueId,
    application: &Application,
) -> Result<(Stream, Option<Source>)> {
    let (key, endpoint) = id.decode()?;
    let meeting = async {
        let stream = dial(&endpoint, &key, route(&endpoint)).await.map_err(lost)?;
        stream.send(application).await.map_err(lost)?;
        let source = stream.receive::<Answer>().await.map_err(lost)??;
        Ok((stream, source))
    };
    within(application, meeting).await
}

async fn within<T>(application: &Application, work: impl Future<Output = Result<T>>) -> Result<T> {
    let limit = application.limit.map_or(Duration::MAX, |it| it.saturating_add(TIME_TO_ANSWER));
    wait::timeout(limit, work).await.unwrap_or_else(|| Err(lost("it does not answer")))
}

fn lost(cause: impl Display) -> Error {
    let message = format!(
        "cannot reach the process that made the unique ID ({cause}); it must run until all ranks \
         have joined, an ID serves one communicator, and no firewall may block its port"
    );
    Error::new(ErrorKind::LostPeer, message)
}
