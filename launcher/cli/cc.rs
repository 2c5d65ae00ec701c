//! `rcx cc`: the C compiler with rcx's headers and library.

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use crate::base::error::{Error, Result, code};
use crate::install::cache::{self, Installation};

/// With any of these the compiler does not link, and some compilers would warn about linker flags.
const NO_LINK: [&str; 6] = ["-c", "-S", "-E", "-M", "-MM", "-fsyntax-only"];

#[derive(clap::Args)]
pub struct Args {
    /// Print the flags that rcx adds, and compile nothing
    #[arg(long)]
    show: bool,
    /// Print the folder in which CMake and pkg-config find the library
    #[arg(long, conflicts_with = "show")]
    prefix: bool,
    /// Arguments for the compiler, which is $CC or else cc
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    #[arg(required_unless_present_any = ["show", "prefix"])]
    arguments: Vec<OsString>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let installation = cache::install()?;
    if args.prefix {
        println!("{}", installation.lasting_prefix().display());
        return Ok(ExitCode::SUCCESS);
    }
    let mut flags = vec![format!("-I{}", installation.include_dir.display())];
    if !args.arguments.iter().any(|argument| NO_LINK.iter().any(|flag| argument == flag)) {
        flags.extend(link_flags(&installation));
    }
    if args.show {
        println!("{}", flags.join(" "));
        return Ok(ExitCode::SUCCESS);
    }

    let setting = env::var("CC").unwrap_or_default();
    let mut compiler = shlex::split(&setting)
        .ok_or_else(|| Error::usage(format!("CC has an unclosed quote: {setting}")))?;
    // `make CC="rcx cc"` exports that value, which would have rcx start itself for ever.
    if compiler.is_empty() || compiler.windows(2).any(|it| it[0].ends_with("rcx") && it[1] == "cc")
    {
        compiler = vec!["cc".into()];
    }
    // The include directory goes first, so that it wins over another nccl.h.
    let error = Command::new(&compiler[0])
        .args(&compiler[1..])
        .arg(&flags[0])
        .args(&args.arguments)
        .args(&flags[1..])
        .exec();
    let code = if error.kind() == ErrorKind::NotFound { code::NOT_FOUND } else { code::CANNOT_RUN };
    Err(Error::new(
        code,
        format!("cannot run {}: {error}. Install a C compiler, or name one in CC.", compiler[0]),
    ))
}

fn link_flags(installation: &Installation) -> Vec<String> {
    let library = installation.lib_dir.display();
    let search = format!("{library}:{}", installation.lasting_prefix().join("lib").display());
    let mut flags = vec![format!("-L{library}"), "-lrcx".into()];
    // RUNPATH, unlike RPATH, yields to the LD_LIBRARY_PATH that `rcx run` sets on each host.
    for flag in ["--enable-new-dtags", "-rpath", &search] {
        flags.extend(["-Xlinker".into(), flag.into()]);
    }
    flags
}
