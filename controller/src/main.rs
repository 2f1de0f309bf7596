fn main() -> std::process::ExitCode {
    sandboxctl::cli::main()
}
