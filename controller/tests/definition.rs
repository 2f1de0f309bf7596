//! Being here, this test also makes `cargo test` build the binary that the end-to-end tests drive.

#[test]
fn the_command_line_is_well_formed_and_every_argument_has_help() {
    let command = sandboxctl::cli::command();
    command.clone().debug_assert();
    for subcommand in command.get_subcommands() {
        for argument in subcommand.get_arguments() {
            assert!(
                argument.get_help().is_some(),
                "{} {}",
                subcommand.get_name(),
                argument.get_id()
            );
        }
    }
}
