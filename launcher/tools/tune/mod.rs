//! Times every algorithm that could serve a call, and writes an index that selects the fastest.
//!
//! The ranks measure, and rank 0 writes [`Event`]s to its stdout, which the head reads.

mod measure;
mod report;
mod rounds;
mod rules;
mod store;

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, PipeReader};
use std::sync::Arc;
use std::thread;

use rcx_algorithms::{Choice, Collective, Memory};
use serde::{Deserialize, Serialize};

pub use self::measure::TuneConfig;
pub use self::report::Report;
pub use self::store::Store;
use crate::base::error::{Error, Result};
use crate::head::{self, OutputOptions, Settings};
use crate::spec::Job;

/// A noisy measurement counts only if the selected algorithm takes more than this many times the best
/// one's time.
const BEYOND_NOISE: f64 = 1.5;

#[derive(Serialize, Deserialize)]
enum Event {
    /// How often [`Self::Advanced`] will follow, unless some measurements need more sweeps.
    Begin(u64),
    Advanced,
    /// The next part of a candidate's file, which only the ranks may have.
    FilePart {
        name: String,
        bytes: Vec<u8>,
    },
    Measured(Measurement),
}

/// One collective at one size.
#[derive(Serialize, Deserialize)]
pub struct Measurement {
    #[serde(with = "by_name")]
    collective: Collective,
    bytes: u64,
    /// The first is the algorithm that is selected at present.
    times: Vec<Time>,
    is_noisy: bool,
}

#[derive(Serialize, Deserialize)]
struct Time {
    choice: Choice,
    seconds: f64,
}

impl Measurement {
    fn selected(&self) -> &Time {
        &self.times[0]
    }

    fn best(&self) -> &Time {
        self.times.iter().min_by(|a, b| a.seconds.total_cmp(&b.seconds)).unwrap_or(self.selected())
    }

    /// The selected algorithm's time divided by the best one's.
    pub fn slowdown(&self) -> f64 {
        self.selected().seconds / self.best().seconds
    }

    /// Whether noise could explain the result, so that it must neither change a rule nor fail a check.
    pub fn is_inconclusive(&self) -> bool {
        self.is_noisy && self.slowdown() <= BEYOND_NOISE
    }
}

#[derive(Default)]
pub struct Results {
    pub measurements: Vec<Measurement>,
    files: BTreeMap<String, Vec<u8>>,
}

impl Results {
    pub fn save(&self, store: &Store, ranks: u32, memory: Memory) -> Result<()> {
        store.save(rules::from_measurements(&self.measurements, ranks, memory), &self.files)
    }
}

/// Runs a job whose ranks run a [`TuneConfig`]. Returns its exit code and what they measured.
pub fn measure(job: Job, report: &mut Report) -> Result<(u8, Results)> {
    let (events, stdout) =
        io::pipe().map_err(|error| Error::launch(format!("cannot make a pipe: {error}")))?;
    let output: OutputOptions = OutputOptions {
        tags: Some(false),
        stdout: Some(Arc::new(stdout)),
        ..OutputOptions::default()
    };
    let settings: Settings = Settings { output, ..Settings::default() };
    thread::scope(|scope| {
        let listener = scope.spawn(|| listen(events, report));
        let code: Result<u8> = head::launch(job, &settings);
        drop(settings);
        Ok((code?, listener.join().expect("the listener does not panic")))
    })
}

fn listen(events: PipeReader, report: &mut Report) -> Results {
    let mut results: Results = Results::default();
    for line in BufReader::new(events).split(b'\n').map_while(io::Result::ok) {
        match serde_json::from_slice(&line) {
            Ok(Event::Begin(count)) => report.begin(count),
            Ok(Event::Advanced) => report.advance(),
            Ok(Event::FilePart { name, bytes }) => {
                results.files.entry(name).or_default().extend(bytes)
            }
            Ok(Event::Measured(measurement)) => {
                report.add(&measurement);
                results.measurements.push(measurement);
            }
            // A preloaded library or a driver may print too.
            Err(_) => report.pass_on(&String::from_utf8_lossy(&line)),
        }
    }
    results
}

mod by_name {
    use rcx_algorithms::Collective;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(it: &Collective, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(it.name())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Collective, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
