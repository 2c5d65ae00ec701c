//! The `rcx` command.

mod embedded;

fn main() {
    for (path, contents) in embedded::FILES {
        println!("{path}: {} bytes", contents.len());
    }
}
