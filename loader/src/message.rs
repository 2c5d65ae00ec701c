//! What the head and a loader say to each other: lines of words, since the loader's share a stream
//! with the shell's.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::{FromStr, SplitAsciiWhitespace};

use hex::FromHex;

const PREFIX: &str = "rcx-loader: ";

pub type Secret = [u8; 32];

/// Each but `Exit` gets one [`Reply`], after any number of `Progress`.
#[derive(Debug, PartialEq)]
pub enum Order {
    /// Asks whether another host has installed the binary in this cache.
    Look,
    /// The archive follows.
    Receive {
        key: Secret,
    },
    /// Takes the archive from the loader that has this token, at any of its addresses.
    Fetch {
        key: Secret,
        /// Whether `Listen` may follow.
        keeps: bool,
        token: Secret,
        addresses: Vec<SocketAddr>,
    },
    /// Unpacks the binary's embedded files, so that hosts which share the cache need not.
    Unpack,
    /// Serves the archive to callers that have the token.
    Listen {
        token: Secret,
        ports: RangeInclusive<u16>,
        addresses: Vec<IpAddr>,
    },
    Exit,
}

#[derive(Debug, PartialEq)]
pub enum Reply {
    /// The first line. It names the host's cache, and has each address with its interface.
    Hello {
        cache: String,
        addresses: Vec<(String, IpAddr)>,
    },
    Progress,
    Installed,
    /// The binary is not there, did not arrive, or arrived damaged.
    Failed,
    /// The binary could not be written. The loader exits.
    NoRoom,
    Listening(Vec<SocketAddr>),
}

fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|it| format!(" {it}")).collect()
}

fn parse_list<T: FromStr>(words: SplitAsciiWhitespace<'_>) -> Option<Vec<T>> {
    words.map(|it| it.parse().ok()).collect()
}

impl Order {
    pub fn line(&self) -> String {
        let words = match self {
            Self::Look => "look".into(),
            Self::Receive { key } => format!("receive {}", hex::encode(key)),
            Self::Fetch { key, keeps, token, addresses } => {
                let [key, token] = [key, token].map(hex::encode);
                format!("fetch {key} {keeps} {token}{}", list(addresses))
            }
            Self::Unpack => "unpack".into(),
            Self::Listen { token, ports, addresses } => {
                let ports = list([ports.start(), ports.end()]);
                format!("listen {}{ports}{}", hex::encode(token), list(addresses))
            }
            Self::Exit => "exit".into(),
        };
        words + "\n"
    }

    pub(crate) fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_ascii_whitespace();
        let secret = |word: Option<&str>| Secret::from_hex(word?).ok();
        Some(match words.next()? {
            "look" => Self::Look,
            "receive" => Self::Receive { key: secret(words.next())? },
            "fetch" => Self::Fetch {
                key: secret(words.next())?,
                keeps: words.next()?.parse().ok()?,
                token: secret(words.next())?,
                addresses: parse_list(words)?,
            },
            "unpack" => Self::Unpack,
            "listen" => Self::Listen {
                token: secret(words.next())?,
                ports: words.next()?.parse().ok()?..=words.next()?.parse().ok()?,
                addresses: parse_list(words)?,
            },
            "exit" => Self::Exit,
            _ => return None,
        })
    }
}

impl Reply {
    pub(crate) fn line(&self) -> String {
        let words = match self {
            Self::Hello { cache, addresses } => {
                let pairs = addresses.iter().map(|(name, address)| format!("{address}={name}"));
                format!("hello {cache}{}", list(pairs))
            }
            Self::Progress => "progress".into(),
            Self::Installed => "installed".into(),
            Self::Failed => "failed".into(),
            Self::NoRoom => "no-room".into(),
            Self::Listening(addresses) => format!("listening{}", list(addresses)),
        };
        format!("{PREFIX}{words}\n")
    }

    /// Ignores what precedes the reply on its line.
    pub fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_once(PREFIX)?.1.split_ascii_whitespace();
        let pair = |word: &str| {
            let (address, name) = word.split_once('=')?;
            Some((name.into(), address.parse().ok()?))
        };
        Some(match words.next()? {
            "hello" => Self::Hello {
                cache: words.next()?.into(),
                addresses: words.filter_map(pair).collect(),
            },
            "progress" => Self::Progress,
            "installed" => Self::Installed,
            "failed" => Self::Failed,
            "no-room" => Self::NoRoom,
            "listening" => Self::Listening(parse_list(words)?),
            _ => return None,
        })
    }
}
