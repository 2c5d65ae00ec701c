//! Parses and prints PCI addresses, which drivers, sysfs and topology files each spell differently.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A PCI address. It prints as sysfs spells it: `0000:3b:00.0`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BusId {
    domain: u32,
    /// bus << 8 | device << 3 | function
    location: u16,
}

impl BusId {
    pub fn new(domain: u32, location: u16) -> Self {
        Self { domain, location }
    }

    /// Accepts either case, a domain of any width, and no domain.
    pub fn parse(text: &str) -> Option<Self> {
        let hex = |digits: &str, limit: u32| {
            u32::from_str_radix(digits, 16).ok().filter(|&value| value <= limit)
        };
        let (rest, function) = text.trim().rsplit_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        let location: u32 = hex(bus, 0xff)? << 8 | hex(device, 0x1f)? << 3 | hex(function, 7)?;
        Some(Self::new(hex(domain, u32::MAX)?, location as u16))
    }

    /// Returns the address of function 0. The partitions of an AMD card differ only in the
    /// function.
    pub fn card(self) -> Self {
        Self::new(self.domain, self.location & !7)
    }
}

impl fmt::Display for BusId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, location } = self;
        let (bus, device, function) = (location >> 8, location >> 3 & 0x1f, location & 7);
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function}")
    }
}

impl fmt::Debug for BusId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for BusId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_string())
    }
}

impl<'de> Deserialize<'de> for BusId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text: String = String::deserialize(deserializer)?;
        Self::parse(&text).ok_or_else(|| de::Error::custom(format!("{text:?} is no PCI address")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_address_is_the_same_address() {
        for text in ["0000:3b:1f.7", "00000000:3B:1F.7", "3b:1f.7"] {
            assert_eq!(BusId::parse(text).unwrap().to_string(), "0000:3b:1f.7");
        }
    }

    #[test]
    fn what_is_no_address_is_refused() {
        for text in ["", "fffffff:ffff:ff", "0000:100:00.0", "0000:00:20.0", "0:0:0:0.0"] {
            assert_eq!(BusId::parse(text), None, "{text}");
        }
    }
}
