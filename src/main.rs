fn main() -> std::process::ExitCode {
    // `run_cli` reports a panic as an error of its own, with exit code 2.
    if std::env::var_os("RUST_BACKTRACE").is_none() {
        std::panic::set_hook(Box::new(|_| {}));
    }
    samerun::run_cli(std::env::args_os()).into()
}
