//! `rcx manual`: one page for all commands, made from their help.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use super::examples;
use crate::base::error::Result;
use crate::base::log;

pub fn main() -> Result<ExitCode> {
    let mut page = Vec::new();
    write_page(&mut page).expect("a vector takes everything");
    log::print(page).map(|()| ExitCode::SUCCESS)
}

fn write_page(page: &mut Vec<u8>) -> io::Result<()> {
    let mut rcx = super::public_command().disable_help_subcommand(true);
    rcx.build();
    let top = Man::new(rcx.clone());
    top.render_title(page)?;
    top.render_name_section(page)?;
    top.render_synopsis_section(page)?;
    rcx.get_subcommands().try_for_each(|command| write_command(command, page))
}

fn write_command(command: &Command, page: &mut Vec<u8>) -> io::Result<()> {
    let title = command.get_bin_name().unwrap_or_default().to_uppercase();
    let about = command.get_about().unwrap_or_default().to_string();
    Roff::new().control("SH", [&*title]).text([roman(about)]).to_writer(page)?;

    let (man, mut sections) = (Man::new(command.clone()), Vec::new());
    man.render_synopsis_section(&mut sections)?;
    man.render_options_section(&mut sections)?;
    let mut roff = Roff::new();
    for (index, (purpose, line)) in examples::of(command.get_name()).enumerate() {
        if index == 0 {
            roff.control("SH", ["EXAMPLES"]);
        }
        roff.control("TP", []).text([bold(line)]).text([roman(purpose)]);
    }
    roff.to_writer(&mut sections)?;
    page.write_all(String::from_utf8_lossy(&sections).replace("\n.SH ", "\n.SS ").as_bytes())?;
    command.get_subcommands().try_for_each(|inner| write_command(inner, page))
}
