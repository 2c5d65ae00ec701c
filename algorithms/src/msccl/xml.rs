//! Reads the subset of XML that MSCCL files use, on top of quick-xml: nested elements with
//! attributes, and no text.

use std::borrow::Cow;

use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};

use crate::error::{Defect, Fault};
use crate::limits;

pub struct Elements<'a> {
    text: &'a str,
    reader: Reader<&'a [u8]>,
    depth: usize,
    /// The offset at which the latest tag starts.
    position: usize,
}

impl<'a> Elements<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut reader = Reader::from_str(text);
        reader.config_mut().expand_empty_elements = true;
        Self { text, reader, depth: 0, position: 0 }
    }

    /// Enters the next child of the current element, or leaves that element if it has no more.
    pub fn child(&mut self, allowed: &[&str]) -> Result<Option<BytesStart<'a>>, Fault> {
        loop {
            self.position = self.reader.buffer_position() as usize;
            let flaw = match self.reader.read_event() {
                Ok(Event::Start(tag)) if allowed.iter().any(|name| is_named(&tag, name)) => {
                    self.depth += 1;
                    return Ok(Some(tag));
                }
                Ok(Event::Start(tag)) => {
                    let name = excerpt(tag.name().into_inner());
                    match allowed.first() {
                        Some(expected) => format!("found <{name}> where <{expected}> belongs"),
                        None => format!("<{name}> does not belong here"),
                    }
                }
                Ok(Event::End(_)) => {
                    self.depth -= 1;
                    return Ok(None);
                }
                Ok(Event::Eof) if self.depth == 0 => return Ok(None),
                Ok(Event::Eof) => "the file ends early; was it cut short?".to_owned(),
                Ok(Event::Text(text)) if text.trim_ascii().is_empty() => continue,
                Ok(Event::Text(text)) => {
                    let is_first = self.position == 0;
                    self.position += text.len() - text.trim_ascii_start().len();
                    let text = excerpt(text.trim_ascii());
                    match is_first {
                        true => format!("it starts with {text:?}, which is not XML"),
                        false => format!("stray text {text:?}; remove it"),
                    }
                }
                Ok(Event::CData(_) | Event::GeneralRef(_)) => "stray text; remove it".to_owned(),
                Ok(_) => continue,
                Err(error) => excerpt_of(error.to_string().as_bytes(), 200),
            };
            return Err(Defect::Malformed.because(flaw));
        }
    }

    /// Adds the line number of the latest tag to an error.
    pub fn locate(&self, fault: Fault) -> Fault {
        let before = &self.text.as_bytes()[..self.position.min(self.text.len())];
        fault.at(format_args!("line {}", 1 + before.iter().filter(|&&it| it == b'\n').count()))
    }
}

pub fn is_named(tag: &BytesStart, name: &str) -> bool {
    tag.name().into_inner() == name.as_bytes()
}

/// Returns the attributes of a tag that have these names. Others are ignored.
pub fn attributes<'t, const N: usize>(
    tag: &'t BytesStart,
    names: [&'static str; N],
) -> Result<[Attribute<'t>; N], Fault> {
    let mut found = names.map(|name| Attribute { name, value: None });
    // quick-xml's check for repeated attributes takes quadratic time.
    for attribute in tag.attributes().with_checks(false) {
        let attribute = attribute.map_err(|error| Defect::Malformed.because(error))?;
        let key = attribute.key.into_inner();
        if let Some(slot) = found.iter_mut().find(|it| it.name.as_bytes() == key)
            && slot.value.replace(attribute.value).is_some()
        {
            return Err(Defect::Malformed.because(format!("{} is given twice", slot.name)));
        }
    }
    Ok(found)
}

pub struct Attribute<'t> {
    name: &'static str,
    value: Option<Cow<'t, [u8]>>,
}

impl Attribute<'_> {
    pub fn is_present(&self) -> bool {
        self.value.is_some()
    }

    pub fn text(&self) -> Result<&str, Fault> {
        let missing =
            || Defect::Malformed.because(format!("the attribute {} is missing", self.name));
        let value = self.value.as_deref().ok_or_else(missing)?;
        Ok(str::from_utf8(value.trim_ascii()).unwrap_or_default())
    }

    /// Parses a number. It saturates, so that a huge value is reported as too large and not as
    /// malformed.
    pub fn number(&self) -> Result<u64, Fault> {
        let text = self.text()?;
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(self.is_not("a whole number of 0 or more"));
        }
        Ok(text.parse().unwrap_or(u64::MAX))
    }

    pub fn up_to(&self, limit: u64) -> Result<u32, Fault> {
        let number = self.number()?;
        limits::check(number, limit, format_args!("for {}", self.name))?;
        Ok(number as u32)
    }

    pub fn positive(&self, limit: u64) -> Result<u32, Fault> {
        Some(self.up_to(limit)?).filter(|&it| it > 0).ok_or_else(|| self.is_not("1 or more"))
    }

    /// Returns `None` where the attribute is absent or -1.
    pub fn optional(&self, limit: u64) -> Result<Option<u32>, Fault> {
        let is_unset = !self.is_present() || self.text()? == "-1";
        if is_unset { Ok(None) } else { self.up_to(limit).map(Some) }
    }

    pub fn flag(&self) -> Result<bool, Fault> {
        Ok(self.number()? != 0)
    }

    pub fn is_not(&self, expected: &str) -> Fault {
        let value = excerpt(self.value.as_deref().unwrap_or_default());
        Defect::Malformed.because(format!("{} is {value:?}, but must be {expected}", self.name))
    }
}

fn excerpt(bytes: &[u8]) -> String {
    excerpt_of(bytes, 40)
}

/// Returns the start of a text from a file, without control characters, for an error message.
pub fn excerpt_of(bytes: &[u8], limit: usize) -> String {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(limit)]);
    start.replace(char::is_control, " ") + if bytes.len() > limit { "..." } else { "" }
}
