//! The `xdpfit` command.

fn main() -> std::process::ExitCode {
    xdpfit::cli::main()
}
