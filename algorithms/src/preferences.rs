//! Parses the settings that steer selection, such as `NCCL_ALGO`. The runtime supplies their
//! values, and the selector consults the result.

use serde::{Deserialize, Serialize};

use crate::{Algorithm, Choice, Collective, Generator, Protocol};

/// The user's settings for selection. All ranks of a communicator must have the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Preferences {
    /// The algorithm from `RCX_ALGO`, which is used for every call that it can serve.
    pub forced: Option<Choice>,
    /// `NCCL_ALGO` and `NCCL_PROTO`, as the bits that each collective may not use.
    excluded: [u32; Collective::ALL.len()],
    files_disabled: bool,
    files_need_own_process: bool,
    pub(crate) files_forced: bool,
    pub(crate) most_channels: Option<u32>,
    pub(crate) pivot: Option<bool>,
}

const DIRECT: u32 = 1 << 16;
const FILES: u32 = 1 << 17;
const ALGORITHMS: u32 = (1 << 18) - 1;
const LL: u32 = 1 << 18;
const LL128: u32 = 1 << 19;
const SIMPLE: u32 = 1 << 20;
const PROTOCOLS: u32 = LL | LL128 | SIMPLE;

const NEED_A_SWITCH: [&str; 5] = ["nvls", "nvlstree", "collnet", "collnetdirect", "collnetchain"];

impl Preferences {
    /// Every variable that [`Self::from_variables`] reads.
    pub const VARIABLES: [&str; 9] = [
        "RCX_ALGO",
        "NCCL_ALGO",
        "NCCL_PROTO",
        "NCCL_MAX_NCHANNELS",
        "RCCL_MSCCL_ENABLE",
        "NCCL_MSCCL_ENABLE",
        "RCCL_MSCCL_FORCE_ENABLE",
        "RCCL_MSCCL_ENABLE_SINGLE_PROCESS",
        "RCCL_ALL_TO_ALL_PIVOT_ENABLE",
    ];

    /// Reads the settings through `lookup`. Also returns a warning for each that it had to ignore.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> (Self, Vec<String>) {
        let mut reader = Reader { lookup: &lookup, warnings: Vec::new() };
        let algorithms = reader.exclusions("NCCL_ALGO", ALGORITHMS, algorithm_bits);
        let protocols = reader.exclusions("NCCL_PROTO", PROTOCOLS, protocol_bits);
        let enabled = ["RCCL_MSCCL_ENABLE", "NCCL_MSCCL_ENABLE"].map(|name| reader.switch(name));
        let preferences = Self {
            forced: reader.parsed("RCX_ALGO", str::parse),
            excluded: std::array::from_fn(|index| algorithms[index] | protocols[index]),
            files_disabled: enabled.contains(&Some(false)),
            files_need_own_process: reader.switch("RCCL_MSCCL_ENABLE_SINGLE_PROCESS")
                == Some(false),
            files_forced: reader.switch("RCCL_MSCCL_FORCE_ENABLE") == Some(true),
            most_channels: reader
                .number("NCCL_MAX_NCHANNELS")
                .and_then(|limit| u32::try_from(limit).ok().filter(|&limit| limit > 0)),
            pivot: reader.switch("RCCL_ALL_TO_ALL_PIVOT_ENABLE"),
        };
        (preferences, reader.warnings)
    }

    /// Call this on every rank if any two ranks of the communicator share a process.
    pub fn note_shared_process(&mut self) {
        self.files_disabled |= self.files_need_own_process;
    }

    /// Returns false if MSCCL is switched off, which applies to the scheduler plug-in too.
    pub fn files_enabled(&self) -> bool {
        !self.files_disabled
    }

    /// Returns whether `NCCL_ALGO` allows this kind of algorithm.
    pub(crate) fn allows(&self, collective: Collective, algorithm: &Algorithm) -> bool {
        let bit = match algorithm {
            Algorithm::OneShot | Algorithm::TwoShot => DIRECT,
            Algorithm::File(_) => FILES,
            Algorithm::Generated(generated) => generator_bit(generated.generator),
        };
        self.excluded[collective as usize] & bit == 0
    }

    /// Returns whether `NCCL_PROTO` allows this protocol.
    pub fn allows_protocol(&self, collective: Collective, protocol: Protocol) -> bool {
        let bit = match protocol {
            Protocol::LL => LL,
            Protocol::LL128 => LL128,
            Protocol::Simple => SIMPLE,
        };
        self.excluded[collective as usize] & bit == 0
    }
}

fn generator_bit(generator: Generator) -> u32 {
    1 << generator as u32
}

fn algorithm_bits(name: &str) -> Option<u32> {
    match name {
        "ring" => Some(generator_bit(Generator::Ring)),
        "tree" => Some(generator_bit(Generator::Tree)),
        // Like NCCL's PAT, it gathers and scatters in a logarithmic number of steps.
        "pat" => Some(generator_bit(Generator::HalvingDoubling)),
        "msccl" => Some(FILES),
        _ => None,
    }
}

fn protocol_bits(name: &str) -> Option<u32> {
    match name {
        "ll" => Some(LL),
        "ll128" => Some(LL128),
        "simple" => Some(SIMPLE),
        _ => None,
    }
}

struct Reader<'a> {
    lookup: &'a dyn Fn(&str) -> Option<String>,
    warnings: Vec<String>,
}

impl Reader<'_> {
    fn text(&self, variable: &str) -> Option<String> {
        (self.lookup)(variable).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn parsed<T>(&mut self, variable: &str, parse: fn(&str) -> Result<T, String>) -> Option<T> {
        parse(&self.text(variable)?)
            .map_err(|reason| self.warnings.push(format!("{variable} is ignored: {reason}")))
            .ok()
    }

    fn number(&mut self, variable: &str) -> Option<i64> {
        self.parsed(variable, |text| text.parse().map_err(|_| format!("{text:?} is not a number")))
    }

    fn switch(&mut self, variable: &str) -> Option<bool> {
        self.number(variable).map(|number| number != 0)
    }

    /// Reads NCCL's form, as in `ring,tree;allreduce:^tree`, into each collective's excluded bits.
    fn exclusions(
        &mut self,
        variable: &str,
        all: u32,
        bits_of: fn(&str) -> Option<u32>,
    ) -> [u32; Collective::ALL.len()] {
        let mut excluded = [0; Collective::ALL.len()];
        let text = self.text(variable).unwrap_or_default().to_ascii_lowercase();
        let mut warn = |reason: String| self.warnings.push(format!("{variable}: {reason}"));
        for clause in text.split(';').map(str::trim).filter(|clause| !clause.is_empty()) {
            let (scope, list) = clause.split_once(':').unwrap_or(("", clause));
            let scope = match scope.trim() {
                "" => Ok(0..excluded.len()),
                name => name.parse().map(|it: Collective| it as usize..it as usize + 1),
            };
            let Ok(scope) = scope.map_err(&mut warn) else { continue };
            let is_negated = list.trim_start().starts_with('^');
            let mut named = 0;
            for name in list.split(',').map(|name| name.trim_matches([' ', '^'])) {
                match bits_of(name) {
                    Some(bits) => named |= bits,
                    None if name.is_empty() || is_negated && NEED_A_SWITCH.contains(&name) => {}
                    None if NEED_A_SWITCH.contains(&name) => warn(format!(
                        "{name} needs switch hardware that rcx does not use; falling back to \
                         another algorithm"
                    )),
                    None => warn(format!("{name:?} is unknown and ignored")),
                }
            }
            let bits = if is_negated { named } else { all & !named };
            if is_negated && bits == all {
                warn(format!("{clause:?} leaves nothing to use and is ignored"));
            }
            excluded[scope].fill(if bits == all { 0 } else { bits });
        }
        excluded
    }
}
