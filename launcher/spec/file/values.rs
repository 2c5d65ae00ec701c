//! Reads YAML values as they were typed, so that `3.10`, `no` and `010` stay what they are.
//!
//! An error carries its line only if it is raised while its value is being visited, so the checks
//! are callbacks.

use std::cell::Cell;
use std::collections::HashSet;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

pub type Checked<T> = Result<T, String>;

/// Limits how far aliases can expand a small file.
pub struct Budget(Cell<usize>);

impl Budget {
    const BYTES: usize = 8 << 20;
    const BYTES_PER_VALUE: usize = 32;
    const BYTES_PER_MAPPING: usize = 1024;

    pub fn new() -> Self {
        Self(Cell::new(Self::BYTES))
    }

    /// Charges `bytes` plus a fixed cost, so that many empty values count too.
    pub fn spend(&self, bytes: usize) -> Checked<()> {
        let left = self.0.get().checked_sub(bytes + Self::BYTES_PER_VALUE);
        self.0.set(left.ok_or("the file expands to more than the limit of 8 MiB")?);
        Ok(())
    }
}

/// One scalar, passed through a check.
pub struct Text<'a, F>(pub &'a Budget, pub F);

impl<'de, T, F: FnOnce(&str) -> Checked<T>> DeserializeSeed<'de> for Text<'_, F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl<T, F: FnOnce(&str) -> Checked<T>> Visitor<'_> for Text<'_, F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a single value")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.0.spend(text.len()).map_err(E::custom)?;
        if text.contains(['\u{fffd}', '\0']) {
            return Err(E::custom("this is not text; save the file as UTF-8"));
        }
        self.1(text).map_err(E::custom)
    }
}

/// What a mapping's keys mean and how their values are read.
pub trait Fields {
    type Item;
    const EXPECTED: &str;
    /// The key in its standard spelling, or `None` if its value is to be passed over.
    fn key(&self, typed: &str) -> Checked<Option<String>>;
    fn value<'de, A: MapAccess<'de>>(&self, key: &str, map: &mut A)
    -> Result<Self::Item, A::Error>;
}

/// A mapping without repeated keys, with what its `<<` merges in.
pub struct Mapping<'a, F>(pub &'a Budget, pub &'a F);

type Pairs<F> = Vec<(String, <F as Fields>::Item)>;

impl<'de, F: Fields> DeserializeSeed<'de> for Mapping<'_, F> {
    type Value = Pairs<F>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Pairs<F>, D::Error> {
        self.0.spend(Budget::BYTES_PER_MAPPING).map_err(de::Error::custom)?;
        deserializer.deserialize_any(self)
    }
}

impl<'de, F: Fields> Visitor<'de> for Mapping<'_, F> {
    type Value = Pairs<F>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(F::EXPECTED)
    }

    fn visit_unit<E>(self) -> Result<Pairs<F>, E> {
        Ok(Vec::new())
    }

    fn visit_none<E>(self) -> Result<Pairs<F>, E> {
        Ok(Vec::new())
    }

    /// A list of mappings, as after `<<`. The earlier ones win.
    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Pairs<F>, A::Error> {
        let mut pairs = Vec::new();
        while let Some(more) = list.next_element_seed(Mapping(self.0, self.1))? {
            pairs.extend(more);
        }
        Ok(first_of_each(pairs))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Pairs<F>, A::Error> {
        let (mut own, mut merged) = (Vec::new(), Vec::new());
        let mut seen: HashSet<String> = HashSet::new();
        let mut check = |typed: &str| {
            let key = if typed == "<<" { Some(typed.into()) } else { self.1.key(typed)? };
            let is_new = seen.insert(key.clone().unwrap_or_else(|| typed.into()));
            if is_new { Ok(key) } else { Err(format!("{typed} is given twice; keep one")) }
        };
        while let Some(key) = map.next_key_seed(Text(self.0, &mut check))? {
            match key {
                None => drop(map.next_value::<IgnoredAny>()?),
                Some(key) if key == "<<" => {
                    merged = map.next_value_seed(Mapping(self.0, self.1))?
                }
                Some(key) => own.push((key.clone(), self.1.value(&key, &mut map)?)),
            }
        }
        own.extend(merged);
        Ok(first_of_each(own))
    }
}

fn first_of_each<T>(mut pairs: Vec<(String, T)>) -> Vec<(String, T)> {
    let mut seen: HashSet<String> = HashSet::new();
    pairs.retain(|(key, _)| seen.insert(key.clone()));
    pairs
}

/// A value that may be a scalar, a list of scalars or, given a `joint`, a mapping.
pub struct Several<'a> {
    pub budget: &'a Budget,
    pub expected: &'static str,
    pub scalar: &'a dyn Fn(&str) -> Checked<Vec<String>>,
    pub element: &'a dyn Fn(&str) -> Checked<String>,
    /// What joins a mapping's key and value into one element.
    pub joint: Option<char>,
}

impl Fields for Several<'_> {
    type Item = String;
    const EXPECTED: &'static str = "a mapping";

    fn key(&self, typed: &str) -> Checked<Option<String>> {
        if typed.contains('=') {
            return Err(format!("the name {typed:?} has an = in it; write NAME: value"));
        }
        Ok(Some(typed.into()))
    }

    fn value<'de, A: MapAccess<'de>>(&self, key: &str, map: &mut A) -> Result<String, A::Error> {
        let joint = self.joint.unwrap_or_default();
        map.next_value_seed(Text(self.budget, |it: &str| {
            (self.element)(&format!("{key}{joint}{it}"))
        }))
    }
}

impl<'de> DeserializeSeed<'de> for Several<'_> {
    type Value = Vec<String>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Vec<String>, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Several<'_> {
    type Value = Vec<String>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_unit<E>(self) -> Result<Vec<String>, E> {
        Ok(Vec::new())
    }

    /// YAML reads `command: true` as a boolean, but it names a program.
    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Vec<String>, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<String>, E> {
        Text(self.budget, self.scalar).visit_str(text)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<String>, A::Error> {
        if self.joint.is_none() {
            let next = || list.next_element_seed(Text(self.budget, self.element)).transpose();
            return std::iter::from_fn(next).collect();
        }
        // An element may be a mapping too, as in `- gpu1: 8`.
        let scalar = |text: &str| Ok(vec![(self.element)(text)?]);
        let mut elements = Vec::new();
        while let Some(more) = list.next_element_seed(Several { scalar: &scalar, ..self })? {
            self.budget.spend(0).map_err(de::Error::custom)?;
            elements.extend(more);
        }
        Ok(elements)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Vec<String>, A::Error> {
        if self.joint.is_none() {
            return Err(de::Error::invalid_type(de::Unexpected::Map, &self));
        }
        let pairs = Mapping(self.budget, &self).visit_map(map)?;
        Ok(pairs.into_iter().map(|(_, element)| element).collect())
    }
}
