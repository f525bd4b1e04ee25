//! Once it is loaded, the loader gives it to whoever asks for libibverbs.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libibverbs.so.1");
}
