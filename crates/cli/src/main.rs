//! The `redpoll` binary.

fn main() -> std::process::ExitCode {
    redpoll_cli::main(std::env::args_os()).into()
}
