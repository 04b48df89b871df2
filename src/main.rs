#[cfg(all(feature = "train", target_os = "linux", target_env = "gnu"))]
mod early_start;

fn main() -> std::process::ExitCode {
    run(std::env::args_os()).into()
}

fn run(arguments: impl IntoIterator<Item = impl Into<std::ffi::OsString>>) -> u8 {
    // `run_cli` reports a panic as an error of its own, with exit code 2.
    if std::env::var_os("RUST_BACKTRACE").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
    samerun::run_cli(arguments)
}
