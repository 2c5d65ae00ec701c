//! Timers and joins for the futures that [`block_on`](super::block_on) polls. They use no wakers.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

pub(crate) async fn sleep(duration: Duration) {
    timeout(duration, std::future::pending::<()>()).await;
}

/// Polls a condition that no descriptor signals, at an interval that grows with the time waited.
pub(crate) async fn until<T>(mut check: impl FnMut() -> Option<T>) -> T {
    const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
    const LONGEST_PAUSE: Duration = Duration::from_millis(100);
    let start = Instant::now();
    loop {
        match check() {
            Some(found) => return found,
            None => sleep((start.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await,
        }
    }
}

/// Returns `None` if the time ran out first.
pub(crate) async fn timeout<F: Future>(limit: Duration, future: F) -> Option<F::Output> {
    let deadline = Instant::now().checked_add(limit);
    let mut future = pin!(future);
    poll_fn(|context| match (future.as_mut().poll(context), deadline) {
        (Poll::Ready(output), _) => Poll::Ready(Some(output)),
        (Poll::Pending, None) => Poll::Pending,
        (Poll::Pending, Some(deadline)) if Instant::now() >= deadline => Poll::Ready(None),
        (Poll::Pending, Some(deadline)) => {
            super::wake_at(deadline);
            Poll::Pending
        }
    })
    .await
}

/// Runs all futures to completion, polling them in order.
pub(crate) async fn join_all<F: Future>(futures: impl IntoIterator<Item = F>) -> Vec<F::Output> {
    let mut running: Vec<_> = futures.into_iter().map(Box::pin).enumerate().collect();
    let mut outputs: Vec<_> = running.iter().map(|_| None).collect();
    poll_fn(|context| {
        running.retain_mut(|(index, future)| match future.as_mut().poll(context) {
            Poll::Ready(output) => {
                outputs[*index] = Some(output);
                false
            }
            Poll::Pending => true,
        });
        if running.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    outputs.into_iter().flatten().collect()
}

/// Like [`join_all`], but the first error drops the rest.
pub(crate) async fn try_join<E>(
    futures: impl IntoIterator<Item = impl Future<Output = Result<(), E>>>,
) -> Result<(), E> {
    let mut running: Vec<_> = futures.into_iter().map(Box::pin).collect();
    poll_fn(|context| {
        let mut outcome = Ok(());
        running.retain_mut(|future| {
            outcome.is_ok()
                && match future.as_mut().poll(context) {
                    Poll::Ready(result) => {
                        outcome = result;
                        false
                    }
                    Poll::Pending => true,
                }
        });
        if outcome.is_err() || running.is_empty() { Poll::Ready(outcome) } else { Poll::Pending }
    })
    .await
}
