use sandboxctl_builtin::BUILT_INS;
use sandboxctl_core::catalog::CatalogBuilder;

fn main() -> std::process::ExitCode {
    sandboxctl::cli::main(CatalogBuilder::new(BUILT_INS), sandboxctl::backends())
}
