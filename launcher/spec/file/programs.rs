//! The `programs` key of a job file: a list, in which each program has a few keys of its own.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::Keys;
use super::values::{Checked, Fields, Mapping};
use crate::spec::aliases::{Flag, flag};
use crate::spec::programs::Part;

pub const KEYS: [&str; 4] = ["command", "ranks", "hosts", "env"];
/// The hidden flag that carries a [`Part`].
pub const FLAG: &str = "job-program";

pub struct Programs<'a>(pub &'a Keys<'a>);

impl Fields for Programs<'_> {
    type Item = Vec<Flag>;
    const EXPECTED: &'static str = "a program, such as {ranks: 4, command: [./worker]}";

    fn key(&self, typed: &str) -> Checked<Option<String>> {
        match self.0.key(typed)? {
            Some(key) if !KEYS.contains(&&*key) => {
                Err(format!("{key} is for the whole job; a program has {}", KEYS.join(", ")))
            }
            key => Ok(key),
        }
    }

    fn value<'de, A: MapAccess<'de>>(&self, key: &str, map: &mut A) -> Result<Vec<Flag>, A::Error> {
        self.0.value(key, map)
    }
}

impl<'de> DeserializeSeed<'de> for Programs<'_> {
    type Value = Vec<Flag>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Vec<Flag>, D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Programs<'_> {
    type Value = Vec<Flag>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of programs")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<Flag>, A::Error> {
        let mut flags = Vec::new();
        while let Some(pairs) = list.next_element_seed(Mapping(&self.0.budget, &self))? {
            let mut part = Part::default();
            for Flag { name, value } in pairs.into_iter().flat_map(|(_, flags)| flags) {
                match &*name {
                    "ranks" => part.ranks = value.and_then(|it| it.to_str()?.parse().ok()),
                    "hosts" => part.hosts = value,
                    "env" => part.env.extend(value),
                    _ => part.command.extend(value),
                }
            }
            if part.command.is_empty() {
                let number = flags.len() + 1;
                return Err(de::Error::custom(format!("program {number} has no command")));
            }
            flags.push(flag(FLAG, part.encode()));
        }
        Ok(flags)
    }
}
