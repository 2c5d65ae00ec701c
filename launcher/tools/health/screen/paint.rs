//! Fits text into terminal cells for the live screen, with or without colour.

use console::{Alignment, Style, measure_text_width, pad_str};

use crate::tools::health::report::heat::Heat;
use crate::tools::health::verdict::Status;

#[derive(Clone, Copy)]
pub struct Paint {
    pub has_colour: bool,
}

impl Paint {
    pub fn status(self, status: Status, text: &str) -> String {
        let style = Style::new();
        match status {
            Status::Ok => self.colour(style.green(), text),
            Status::Warn => self.colour(style.yellow().bold(), text),
            Status::Fail => self.colour(style.red().bold(), text),
        }
    }

    pub fn faint(self, text: &str) -> String {
        self.colour(Style::new().color256(245), text)
    }

    /// Reverse video, which works without colour too.
    pub fn bar(self, text: &str) -> String {
        Style::new().reverse().force_styling(true).apply_to(text).to_string()
    }

    pub fn bold(self, text: &str) -> String {
        Style::new().bold().force_styling(true).apply_to(text).to_string()
    }

    pub fn cell(self, heat: Heat, width: usize) -> String {
        let (ink, paper) = match heat {
            Heat::Untested => return " ".repeat(width),
            Heat::Itself => (240, 236),
            Heat::Usual => (34, 28),
            Heat::Lower => (28, 22),
            Heat::Slow => (16, 220),
            Heat::Failed => (231, 160),
        };
        self.colour(
            Style::new().color256(ink).on_color256(paper),
            &format!("{:width$}", heat.mark()),
        )
    }

    fn colour(self, style: Style, text: &str) -> String {
        style.force_styling(self.has_colour).apply_to(text).to_string()
    }
}

/// Pads or truncates `text` to exactly `width` cells.
pub fn fit(text: &str, width: usize) -> String {
    let cut = if measure_text_width(text) > width && width > 0 {
        start_of(text, width - 1).to_owned() + "~"
    } else {
        start_of(text, width).to_owned()
    };
    pad_str(&cut, width, Alignment::Left, None).into_owned()
}

/// Like [`fit`], but keeps the end, which is where names in a cluster differ.
pub fn fit_end(text: &str, width: usize) -> String {
    if measure_text_width(text) <= width || width < 2 {
        return fit(text, width);
    }
    let reversed: String = text.chars().rev().collect();
    let end: String = start_of(&reversed, width - 1).chars().rev().collect();
    fit(&format!("~{end}"), width)
}

/// Breaks at spaces where it can.
pub fn wrap(mut text: &str, width: usize) -> Vec<&str> {
    let mut lines = Vec::new();
    while !text.is_empty() {
        let mut line = start_of(text, width.max(2));
        if line.len() < text.len() && !text[line.len()..].starts_with(' ') {
            line = line.rsplit_once(' ').map_or(line, |(words, _)| words);
        }
        lines.push(line);
        text = text[line.len()..].trim_start();
    }
    lines
}

fn start_of(text: &str, width: usize) -> &str {
    let mut used = 0;
    let overflow = text.char_indices().find(|&(_, it)| {
        used += if it.is_ascii() { 1 } else { measure_text_width(it.encode_utf8(&mut [0; 4])) };
        used > width
    });
    overflow.map_or(text, |(at, _)| &text[..at])
}
