//! Links a debug build at a fixed address. Relocating so large a program takes most of a short command's time, and the tests
//! run tens of thousands of commands. A release build stays position-independent.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let is_set_to = |name, value| std::env::var(name).is_ok_and(|set| set == value);
    if is_set_to("PROFILE", "debug") && is_set_to("CARGO_CFG_TARGET_ENV", "gnu") {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
