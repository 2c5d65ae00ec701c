//! A relay's writes to the head. What all of its agents send, such as their statuses or their parts
//! of an MPI fence, goes in one write.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc::Receiver;
use tokio::time::{Instant, timeout_at};

use super::{ChannelId, FromRelay, WRITE_SIZE};
use crate::protocol::frame;

/// Whether a message may wait for the like from the relay's other agents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// All agents send it at about the same time, or at the same rate.
    #[default]
    Routine,
    /// A host's part of a fence of all ranks, which cannot end before the group's last part.
    Fence,
    Urgent,
}

pub struct Outgoing {
    pub message: FromRelay,
    pub urgency: Urgency,
}

impl From<FromRelay> for Outgoing {
    fn from(message: FromRelay) -> Self {
        Self { message, urgency: Urgency::Urgent }
    }
}

/// Writes the messages in order. Those that are not urgent wait until every open channel has one,
/// but no longer than `longest_wait`.
pub async fn write(
    mut output: impl AsyncWrite + Unpin,
    mut messages: Receiver<Outgoing>,
    longest_wait: Duration,
) -> io::Result<()> {
    let mut open = HashSet::<ChannelId>::new();
    // This outlasts a write, so that a fence's last part never waits for those that have gone.
    let mut in_fence = HashSet::<ChannelId>::new();
    while let Some(first) = messages.recv().await {
        let (mut bytes, mut senders, mut is_due) = (Vec::new(), HashSet::new(), false);
        let (deadline, mut next) = (Instant::now() + longest_wait, Some(first));
        while let Some(Outgoing { message, urgency }) = next {
            frame::encode(&message, &mut bytes);
            match message {
                FromRelay::Opened(id) => _ = open.insert(id),
                FromRelay::Ended(id, _) => _ = open.remove(&id),
                FromRelay::Data(id, _) => {
                    senders.insert(id);
                    in_fence.extend((urgency == Urgency::Fence).then_some(id));
                }
                FromRelay::Heartbeat { .. } => {}
            }
            if in_fence.len() >= open.len() {
                in_fence.clear();
                is_due = true;
            }
            is_due |= urgency == Urgency::Urgent || senders.len() >= open.len();
            next = match is_due {
                _ if bytes.len() >= WRITE_SIZE => None,
                true => messages.try_recv().ok(),
                false => timeout_at(deadline, messages.recv()).await.ok().flatten(),
            };
        }
        output.write_all(&bytes).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, duplex};
    use tokio::sync::mpsc;
    use tokio::time::sleep;

    use super::*;

    /// Has 32 agents answer a millisecond apart, but for `absent`. Returns each write's number of
    /// answers.
    async fn writes(urgency: Urgency, absent: Option<ChannelId>) -> Vec<usize> {
        let ((output, mut head), (queue, messages)) = (duplex(1 << 20), mpsc::channel(64));
        let agents = async move {
            for id in 0..32 {
                queue.send(FromRelay::Opened(id).into()).await.unwrap();
            }
            for id in (0..32).filter(|&id| Some(id) != absent) {
                sleep(Duration::from_millis(1)).await;
                let message = FromRelay::Data(id, vec![0; 100].into());
                queue.send(Outgoing { message, urgency }).await.unwrap();
            }
            // An urgent message would release any that still wait.
            sleep(Duration::from_secs(1)).await;
            queue.send(FromRelay::Data(0, vec![].into()).into()).await.unwrap();
        };
        let count = async {
            let (mut counts, mut bytes) = (Vec::new(), vec![0; 1 << 20]);
            while let Ok(length @ 1..) = head.read(&mut bytes).await {
                let mut unread = &bytes[..length];
                let all = std::iter::from_fn(|| frame::read(&mut unread).ok());
                counts.push(all.filter(|it| matches!(it, FromRelay::Data(..))).count());
            }
            counts.into_iter().filter(|&it| it > 0).collect()
        };
        tokio::join!(count, agents, write(output, messages, Duration::from_millis(100))).0
    }

    #[tokio::test(start_paused = true)]
    async fn the_answers_of_a_group_take_one_write_even_if_one_never_comes() {
        assert_eq!(writes(Urgency::Routine, None).await, [32, 1]);
        assert_eq!(writes(Urgency::Routine, Some(7)).await, [31, 1]);
        assert_eq!(writes(Urgency::Urgent, None).await, [1; 33]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_last_part_of_a_fence_does_not_wait() {
        let ((output, mut head), (queue, messages)) = (duplex(1 << 20), mpsc::channel(64));
        let agents = async move {
            let mut bytes = vec![0; 1 << 20];
            for id in 0..2 {
                queue.send(FromRelay::Opened(id).into()).await.unwrap();
            }
            assert!(head.read(&mut bytes).await.unwrap() > 0);
            for (id, milliseconds) in [(0, 100), (1, 0), (1, 100), (0, 0)] {
                let (start, message) = (Instant::now(), FromRelay::Data(id, vec![0].into()));
                queue.send(Outgoing { message, urgency: Urgency::Fence }).await.unwrap();
                assert!(head.read(&mut bytes).await.unwrap() > 0);
                assert_eq!(start.elapsed().as_millis(), milliseconds);
            }
        };
        tokio::join!(agents, write(output, messages, Duration::from_millis(100))).1.unwrap();
    }
}
