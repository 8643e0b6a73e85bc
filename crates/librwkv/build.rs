//! Link options for both C libraries.

use std::env;

fn main() {
    let variable = |name| env::var(name).unwrap_or_default();
    let library = variable("CARGO_PKG_NAME").replace("redpoll-", "");
    // Without a name of its own, a library is recorded in programs by the path that it was built at.
    if variable("CARGO_CFG_TARGET_VENDOR") == "apple" {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-install_name,@rpath/{library}.dylib");
    } else if variable("CARGO_CFG_TARGET_FAMILY") == "unix" {
        // The form for a cdylib would also rename the Python module, which links this crate.
        println!("cargo::rustc-link-arg=-Wl,-soname,{library}.so");
        // Clients call `dlclose` after freeing one context, while the threads of others still run
        // this code. macOS never unloads a library that has thread-local variables.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    }
    println!("cargo::rerun-if-changed=../librwkv/build.rs");
}
