//! Runs the commands that only read files before libtorch starts, which takes 0.4 s and 100 MB.
//!
//! glibc's loader calls a program's `.preinit_array` before the constructors of its libraries.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;

/// None of these may touch libtorch.
const READING_COMMANDS: [&str; 5] = ["compare", "vote", "check", "show", "completions"];

type Strings = *const *const c_char;

unsafe extern "C" {
    static mut environ: Strings;
}

// SAFETY: the section holds functions of this signature.
#[unsafe(link_section = ".preinit_array")]
#[used]
static BEFORE_LIBRARIES: unsafe extern "C" fn(c_int, Strings, Strings) = run_if_only_reading;

unsafe extern "C" fn run_if_only_reading(count: c_int, arguments: Strings, variables: Strings) {
    // SAFETY: the loader gives `count` strings that last as long as the process.
    let argument = |index| OsStr::from_bytes(unsafe { CStr::from_ptr(*arguments.add(index)) }.to_bytes());
    let arguments: Vec<_> = (0..count as usize).map(argument).collect();
    if !arguments.get(1).is_some_and(|command| READING_COMMANDS.iter().any(|reading| command == reading)) {
        return;
    }
    // SAFETY: there is no other thread, and libc's own constructor would store the same pointer.
    unsafe { environ = variables };
    // Rust's runtime has not started either, and it would keep a closed pipe from killing the process.
    if signal_hook::flag::register(signal_hook::consts::SIGPIPE, std::sync::Arc::default()).is_ok() {
        signal_hook::low_level::exit(super::run(arguments).into());
    }
}
