fn main() {
    // The rcx package builds the program from these sources.
    let sources = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets it");
    println!("cargo::metadata=src={sources}");
    println!("cargo::rerun-if-env-changed=CHECKOUT_DIR");
    println!("cargo::rerun-if-changed=build.rs");
}
