//! `--trace`: all ranks' calls as one timeline, in the JSON trace format that Perfetto opens.
//!
//! Each rank is a process there, and each of its communicators has a track for collectives, one for
//! sends and receives, and one for all calls on rcx's own GPU kernel.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use rcx_runtime::Signature;
use rcx_runtime::recorder::{Event, GpuCall, Step};
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::base::error::{Error, Result};
use crate::base::os;
use crate::base::output_file::{self, Exclusive};

/// How many events may be queued for the writer thread. Further ones are dropped, so that the head
/// never waits for the disk.
const ROOM: usize = 300_000;
/// The tracks of a communicator.
const TRACKS: usize = 3;

pub struct Trace {
    path: PathBuf,
    batches: Sender<Batch>,
    begun: Sender<()>,
    room: Arc<Semaphore>,
    writer: JoinHandle<io::Result<()>>,
    lost: u64,
}

struct Batch {
    rank: u32,
    host: String,
    events: Vec<Event>,
    /// Events before these were lost.
    follows_gap: bool,
    _room: OwnedSemaphorePermit,
}

impl Trace {
    /// Only opens the file. It starts no thread, so that --detach can still fork.
    pub fn create(path: &Path) -> Result<File> {
        output_file::check("--trace", path, &heading())?;
        File::options().append(true).create(true).open(path).map_err(|error| {
            Error::usage(format!("cannot write {} for --trace: {error}", path.display()))
        })
    }

    pub fn start(path: PathBuf, file: File) -> Result<Self> {
        let ((batches, queue), (begun, beginning)) = (mpsc::channel(), mpsc::channel());
        let zero = os::unix_nanoseconds();
        let write = move || {
            // An earlier trace stays if no rank ever starts.
            if file.metadata()?.len() > 0 {
                let Ok(()) = beginning.recv() else { return Ok(()) };
                file.set_len(0)?;
            }
            Timeline { file: BufWriter::new(Exclusive::new(file)), zero }.write(queue)
        };
        let writer = thread::Builder::new().spawn(write).map_err(|error| {
            Error::launch(format!("cannot start a thread for --trace: {error}"))
        })?;
        Ok(Self { path, batches, begun, room: Arc::new(Semaphore::new(ROOM)), writer, lost: 0 })
    }

    /// Lets the trace replace an earlier one, now that ranks are starting.
    pub fn begin(&self) {
        let _ = self.begun.send(());
    }

    pub fn add(&mut self, rank: u32, host: &str, events: Vec<Event>, lost: u64) {
        self.lost += lost;
        match Arc::clone(&self.room).try_acquire_many_owned(events.len() as u32) {
            Ok(_room) => {
                _ = self.batches.send(Batch {
                    rank,
                    host: host.into(),
                    events,
                    follows_gap: lost > 0,
                    _room,
                })
            }
            Err(_) => self.lost += events.len() as u64,
        }
    }

    /// Returns a warning if the file is not complete.
    pub fn finish(self) -> Option<String> {
        drop((self.batches, self.begun));
        let (path, lost) = (self.path.display(), self.lost);
        match self.writer.join() {
            Ok(Err(error)) => Some(format!("cannot write {path}: {error}")),
            _ if lost > 0 => {
                Some(format!("{path} lacks about {} calls, which came too fast", lost.div_ceil(2)))
            }
            _ => None,
        }
    }
}

/// How every trace starts.
fn heading() -> String {
    format!("[{}", json!({"ph": "M", "name": "rcx", "pid": 0, "args": {"version": 1}}))
}

struct Timeline {
    file: BufWriter<Exclusive>,
    zero: u64,
}

/// One rank's part in one communicator.
#[derive(Default)]
struct Tracks {
    rank: u32,
    /// The number of the collectives' track. Those of the messages and the GPU follow.
    number: usize,
    collectives: VecDeque<Span>,
    messages: Vec<Span>,
    /// A collective that is queued behind another is drawn from that one's end.
    busy_until: u64,
    on_gpu: VecDeque<Span>,
    has_gpu_track: bool,
    /// The times of the last group on the GPU.
    last_on_gpu: Range<u64>,
}

struct Span {
    step: Step,
    start: u64,
}

impl Timeline {
    fn write(mut self, queue: Receiver<Batch>) -> io::Result<()> {
        self.file.write_all(heading().as_bytes())?;
        let mut ranks: BTreeMap<u32, BTreeMap<u64, Tracks>> = BTreeMap::new();
        for Batch { rank, host, events, follows_gap, _room } in queue {
            let communicators = ranks.entry(rank).or_default();
            if communicators.is_empty() {
                self.name("process_name", rank, 0, &format!("rank {rank} on {host}"))?;
            }
            for tracks in communicators.values_mut().filter(|_| follows_gap) {
                tracks.collectives.clear();
                tracks.messages.clear();
                tracks.on_gpu.clear();
            }
            for event in events {
                let known = communicators.len();
                let tracks = communicators.entry(event.communicator).or_default();
                if tracks.number == 0 {
                    (tracks.rank, tracks.number) = (rank, TRACKS * known + 1);
                    self.name(
                        "thread_name",
                        rank,
                        tracks.number,
                        &format!("communicator {known}"),
                    )?;
                    self.name(
                        "thread_name",
                        rank,
                        tracks.number + 1,
                        &format!("communicator {known} messages"),
                    )?;
                }
                self.add(tracks, event)?;
            }
        }
        // Include the calls that never finished, since they show where a job hung.
        for tracks in ranks.values().flat_map(BTreeMap::values) {
            for span in tracks.collectives.iter().chain(&tracks.messages).chain(&tracks.on_gpu) {
                self.span(tracks, span, None)?;
            }
        }
        self.file.write_all(b"\n]\n")?;
        self.file.flush()
    }

    fn add(
        &mut self,
        tracks: &mut Tracks,
        Event { nanoseconds: now, step, .. }: Event,
    ) -> io::Result<()> {
        let last_finished = match step {
            Step::Joining | Step::Entered(_) => {
                tracks.collectives.push_back(Span { step, start: now });
                return Ok(());
            }
            Step::Sending(..) | Step::Receiving(..) => {
                tracks.messages.push(Span { step, start: now });
                return Ok(());
            }
            Step::Delivered => {
                let messages = std::mem::take(&mut tracks.messages);
                return messages.iter().try_for_each(|span| self.span(tracks, span, Some(now)));
            }
            // The call is drawn for as long as its kernel ran.
            Step::Started(number) => {
                let is_it = |span: &&mut Span| span.call().is_some_and(|it| it.number() == number);
                tracks.collectives.iter_mut().find(is_it).into_iter().for_each(|it| it.start = now);
                return Ok(());
            }
            Step::Enqueued(_) => {
                tracks.on_gpu.push_back(Span { step, start: now });
                return self.name_gpu_track(tracks);
            }
            // The call does not run now, and a replay will give its times.
            Step::Captured(call) => {
                let index = tracks.on_gpu.iter().rposition(|it| it.step == Step::Enqueued(call));
                index.map(|index| tracks.on_gpu.remove(index));
                return Ok(());
            }
            Step::Ran(call, nanoseconds) => {
                return self.add_on_gpu(tracks, call, now.saturating_sub(nanoseconds)..now);
            }
            Step::Ready => 0,
            Step::Finished(number) => number,
        };
        let has_finished =
            |span: &mut Span| span.call().map_or(0, |it| it.number()) <= last_finished;
        while let Some(span) = tracks.collectives.pop_front_if(has_finished) {
            self.span(tracks, &span, Some(now))?;
            tracks.busy_until = now;
        }
        Ok(())
    }

    fn name_gpu_track(&mut self, tracks: &mut Tracks) -> io::Result<()> {
        if std::mem::replace(&mut tracks.has_gpu_track, true) {
            return Ok(());
        }
        let name = format!("communicator {} on the GPU", tracks.number / TRACKS);
        self.name("thread_name", tracks.rank, tracks.number + 2, &name)
    }

    fn add_on_gpu(
        &mut self,
        tracks: &mut Tracks,
        call: GpuCall,
        ran: Range<u64>,
    ) -> io::Result<()> {
        self.name_gpu_track(tracks)?;
        let (step, last) = (Step::Enqueued(call), &mut tracks.last_on_gpu);
        // A replay has no open span. A call whose times were lost leaves one, which is dropped here.
        if let Some(index) = tracks.on_gpu.iter().position(|it| it.step == step) {
            tracks.on_gpu.drain(..=index);
        }
        // The calls of a group share their times. A corrected clock must not make groups overlap.
        if ran.end != last.end {
            *last = ran.start.max(last.end)..ran.end.max(last.end);
        }
        let Range { start, end } = *last;
        self.span(tracks, &Span { step, start }, Some(end))
    }

    fn name(&mut self, kind: &str, rank: u32, track: usize, name: &str) -> io::Result<()> {
        let event = json!({"ph": "M", "name": kind, "pid": process(rank), "tid": track, "args": {"name": name}});
        write!(self.file, ",\n{event}")
    }

    /// Writes one span. There may be millions and none needs escaping, so this bypasses serde.
    fn span(&mut self, tracks: &Tracks, span: &Span, end: Option<u64>) -> io::Result<()> {
        let (name, peer) = match span.step {
            Step::Sending(peer, _) | Step::Enqueued(GpuCall::Send(peer, _)) => ("send", Some(peer)),
            Step::Receiving(peer, _) | Step::Enqueued(GpuCall::Receive(peer, _)) => {
                ("recv", Some(peer))
            }
            _ => (span.call().map_or("init", |call| call.name()), None),
        };
        let (track, start) = match span.step {
            Step::Enqueued(_) if end.is_none() => (2, span.start.max(tracks.last_on_gpu.end)),
            Step::Enqueued(_) => (2, span.start),
            _ if peer.is_some() => (1, span.start),
            _ => (0, span.start.max(tracks.busy_until)),
        };
        let (pid, tid) = (process(tracks.rank), tracks.number + track);
        // Perfetto truncates a start and a duration separately, and drops a span that then overlaps
        // another. Multiples of 1/8 microsecond are exact in binary, which avoids that.
        let microseconds = |from: u64, to: u64| (to / 125).saturating_sub(from / 125) as f64 / 8.0;
        let file = &mut self.file;
        write!(
            file,
            ",\n{{\"name\":\"{name}\",\"pid\":{pid},\"tid\":{tid},\"ts\":{},",
            microseconds(self.zero, start)
        )?;
        match end {
            Some(end) => {
                write!(file, "\"ph\":\"X\",\"dur\":{},\"args\":{{", microseconds(start, end))?
            }
            None => write!(file, "\"ph\":\"B\",\"args\":{{")?,
        }
        peer.map_or(Ok(()), |peer| write!(file, "\"peer\":{peer},"))?;
        span.call().map_or(Ok(()), |call| write!(file, "\"call\":\"{call}\""))?;
        file.write_all(b"}}")
    }
}

impl Span {
    fn call(&self) -> Option<Signature> {
        match self.step {
            Step::Entered(call) | Step::Sending(_, call) | Step::Receiving(_, call) => Some(call),
            Step::Enqueued(
                GpuCall::Collective(call) | GpuCall::Send(_, call) | GpuCall::Receive(_, call),
            ) => Some(call),
            _ => None,
        }
    }
}

/// The pid for a rank in the trace. Viewers treat pid 0 as the idle task.
fn process(rank: u32) -> u32 {
    rank + 1
}
