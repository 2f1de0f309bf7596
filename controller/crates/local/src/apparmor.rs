//! Ubuntu's restriction of user namespaces, and the AppArmor profile that lifts it.

use std::{fs, path::Path};

use rustix::thread::CapabilitySet;

/// The profile that the Debian package installs. The daemon inherits it from the controller.
const PROFILE: &str = include_str!("../../../../packaging/sandboxctl.apparmor");
pub(crate) const PACKAGED_PROGRAM: &str = "/usr/bin/sandboxctl";

/// Whether the kernel restricts the user namespaces of programs that have no profile. A container sees its host's setting.
pub(crate) fn restricts_user_namespaces() -> bool {
    read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1"
}

/// Whether the restriction applies to this process. It applies to root too, in a container that drops `CAP_SYS_ADMIN`.
pub(crate) fn restricts_this_process() -> bool {
    let is_exempt = rustix::thread::capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN));
    restricts_user_namespaces() && !is_exempt && read("/proc/self/attr/current") == "unconfined"
}

/// The name of the profile for `program`, and of its file. Each installation has its own, so that none replaces another's.
pub(crate) fn profile_name(program: &Path) -> String {
    let path = program.to_string_lossy();
    path.trim_start_matches('/')
        .replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', ".")
}

/// The shell commands that install and load a profile for `program`.
pub(crate) fn install_commands(program: &Path) -> String {
    let name = profile_name(program);
    let profile = PROFILE
        .replace(&profile_name(PACKAGED_PROGRAM.as_ref()), &name)
        .replace(PACKAGED_PROGRAM, &escape(program));
    format!(
        "sudo tee /etc/apparmor.d/{name} <<'END'\n\
         {profile}\
         END\n\
         sudo apparmor_parser --replace /etc/apparmor.d/{name}"
    )
}

/// Escapes a path for a quoted AppArmor glob.
fn escape(path: &Path) -> String {
    let mut escaped = String::new();
    for character in path.to_string_lossy().chars() {
        if r#"\"*?[]{}^"#.contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

fn read(path: &str) -> String {
    let content = fs::read_to_string(path).unwrap_or_default();
    content.trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_installation_gets_a_profile_of_its_own() {
        let commands = install_commands("/home/a b/[x]/sandboxctl".as_ref());
        let header = r#"profile home.a.b..x..sandboxctl "/home/a b/\[x\]/sandboxctl" flags="#;
        assert!(commands.contains(header), "{commands}");
        assert!(commands.ends_with(" /etc/apparmor.d/home.a.b..x..sandboxctl"));
        assert!(!commands.contains("usr"), "{commands}");
    }
}
