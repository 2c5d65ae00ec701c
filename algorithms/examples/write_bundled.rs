//! Rewrites algorithms/bundled/: `cargo run -p rcx-algorithms --example write_bundled`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;

fn main() -> io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("bundled");
    fs::remove_dir_all(&root)?;
    for (directory, name, text) in rcx_algorithms::bundled::generate() {
        fs::create_dir_all(root.join(directory))?;
        let mut file = File::create(root.join(directory).join(&name))?;
        if name.ends_with(".gz") {
            let mut encoder = GzEncoder::new(file, Compression::best());
            encoder.write_all(text.as_bytes())?;
            encoder.finish()?;
        } else {
            file.write_all(text.as_bytes())?;
        }
    }
    Ok(())
}
