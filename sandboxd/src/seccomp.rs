//! The system calls that a sandbox may not make.

use std::collections::BTreeMap;

use libc::c_long;
use sandboxd_proto::{Failure, Reason, Result};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, sock_filter,
};

/// The rules for each system call. A call is refused if any of its rules matches, or always if it has none.
type Rules = BTreeMap<c_long, Vec<SeccompRule>>;

/// This number is the same on every architecture, but the `libc` crate lacks it on some.
const SYS_FCHMODAT2: c_long = 452;

/// Calls whose arguments are in memory, where a filter cannot read them. On ENOSYS, programs fall back to older calls.
const UNFILTERABLE: [c_long; 4] = [
    libc::SYS_clone3,
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
];

/// Calls that can gain privileges, or that reach parts of the kernel that namespaces do not isolate.
const FORBIDDEN: &[c_long] = &[
    libc::SYS_acct,
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_chroot,
    libc::SYS_delete_module,
    libc::SYS_finit_module,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_init_module,
    libc::SYS_kexec_load,
    libc::SYS_keyctl,
    libc::SYS_mount,
    libc::SYS_mount_setattr,
    libc::SYS_move_mount,
    libc::SYS_open_by_handle_at,
    libc::SYS_open_tree,
    libc::SYS_perf_event_open,
    libc::SYS_pivot_root,
    libc::SYS_quotactl,
    libc::SYS_quotactl_fd,
    libc::SYS_reboot,
    libc::SYS_request_key,
    libc::SYS_setns,
    libc::SYS_swapoff,
    libc::SYS_swapon,
    libc::SYS_syslog,
    libc::SYS_umount2,
    libc::SYS_userfaultfd,
];

/// Installs the filter of a `local` sandbox, and of a container whose engine has a weaker one.
pub(crate) fn confine() -> Result<()> {
    install(confinement_rules().map_err(install_error)?, &UNFILTERABLE)
}

fn confinement_rules() -> Result<Rules, BackendError> {
    let mut rules: Rules = FORBIDDEN.iter().map(|call| (*call, Vec::new())).collect();
    for call in [libc::SYS_clone, libc::SYS_unshare] {
        let new_user_namespace = has_bits(0, libc::CLONE_NEWUSER as u64)?;
        rules.insert(call, vec![SeccompRule::new(vec![new_user_namespace])?]);
    }
    // An ioctl's number has one type in glibc and another in musl.
    let terminal_injection = vec![
        equals(1, libc::TIOCSTI as _)?,
        equals(1, libc::TIOCLINUX as _)?,
    ];
    rules.insert(libc::SYS_ioctl, terminal_injection);
    // A virtual machine's sockets to its host belong to no network namespace.
    rules.insert(libc::SYS_socket, vec![equals(0, libc::AF_VSOCK as u64)?]);
    Ok(rules)
}

/// Installs the filter of a sandbox that shares a host directory, where a setuid file would outlive the sandbox.
pub(crate) fn forbid_setuid_files() -> Result<()> {
    // The call, the index of its mode argument, and the index of its flags if they decide whether a file is created.
    let calls = [
        (libc::SYS_fchmod, 1, None),
        (libc::SYS_fchmodat, 2, None),
        (SYS_FCHMODAT2, 2, None),
        (libc::SYS_mknodat, 2, None),
        (libc::SYS_openat, 3, Some(2)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_chmod, 1, None),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_creat, 1, None),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_mknod, 1, None),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_open, 2, Some(1)),
    ];
    let mut rules = Rules::new();
    for (call, mode_index, flags_index) in calls {
        rules.insert(
            call,
            setuid_rules(mode_index, flags_index).map_err(install_error)?,
        );
    }
    install(rules, &[&UNFILTERABLE[1..], &[libc::SYS_openat2]].concat())
}

/// Matches a call whose mode has the setuid or setgid bit. With `flags_index`, the call must also create a file.
fn setuid_rules(mode_index: u8, flags_index: Option<u8>) -> Result<Vec<SeccompRule>, BackendError> {
    let mut rules = Vec::new();
    for bit in [libc::S_ISUID, libc::S_ISGID] {
        let has_special_bit = has_bits(mode_index, bit.into())?;
        let Some(flags_index) = flags_index else {
            rules.push(SeccompRule::new(vec![has_special_bit])?);
            continue;
        };
        for flag in [libc::O_CREAT, libc::O_TMPFILE] {
            let creates_file = has_bits(flags_index, flag as u64)?;
            rules.push(SeccompRule::new(vec![
                has_special_bit.clone(),
                creates_file,
            ])?);
        }
    }
    Ok(rules)
}

/// Refuses to set a resource limit of any process by its ID. This protects the daemon where no broker can.
pub(crate) fn forbid_limiting_others() -> Result<()> {
    let is_given = |argument, length| SeccompCondition::new(argument, length, SeccompCmpOp::Ne, 0);
    let rule = || {
        let has_process = is_given(0, SeccompCmpArgLen::Dword)?;
        let has_new_limit = is_given(2, SeccompCmpArgLen::Qword)?;
        SeccompRule::new(vec![has_process, has_new_limit])
    };
    let rules = [(libc::SYS_prlimit64, vec![rule().map_err(install_error)?])];
    install(rules.into(), &[])
}

fn has_bits(argument: u8, bits: u64) -> Result<SeccompCondition, BackendError> {
    SeccompCondition::new(
        argument,
        SeccompCmpArgLen::Dword,
        SeccompCmpOp::MaskedEq(bits),
        bits,
    )
}

fn equals(argument: u8, value: u64) -> Result<SeccompRule, BackendError> {
    SeccompRule::new(vec![SeccompCondition::new(
        argument,
        SeccompCmpArgLen::Dword,
        SeccompCmpOp::Eq,
        value,
    )?])
}

/// Installs the filter of a sandbox whose root is its only user. Package managers fail unless these calls succeed.
pub(crate) fn emulate_root() -> Result<()> {
    let rules = emulation_rules().map_err(install_error)?;
    let program = compile(rules, 0).map_err(install_error)?;
    seccompiler::apply_filter(&program).map_err(install_error)
}

fn emulation_rules() -> Result<Rules, BackendError> {
    let always = [
        libc::SYS_capset,
        libc::SYS_fchown,
        libc::SYS_fchownat,
        libc::SYS_setgid,
        libc::SYS_setgroups,
        libc::SYS_setregid,
        libc::SYS_setresgid,
        libc::SYS_setresuid,
        libc::SYS_setreuid,
        libc::SYS_setuid,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chown,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_lchown,
    ];
    let mut rules: Rules = always.iter().map(|call| (*call, Vec::new())).collect();
    // The call, and the index of its mode argument.
    let node_calls = [
        (libc::SYS_mknodat, 2),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_mknod, 1),
    ];
    for (call, mode_index) in node_calls {
        let mut devices = Vec::new();
        for kind in [libc::S_IFCHR, libc::S_IFBLK] {
            let is_kind = SeccompCondition::new(
                mode_index,
                SeccompCmpArgLen::Dword,
                SeccompCmpOp::MaskedEq(libc::S_IFMT.into()),
                kind.into(),
            )?;
            devices.push(SeccompRule::new(vec![is_kind])?);
        }
        rules.insert(call, devices);
    }
    Ok(rules)
}

/// Refuses what `rules` match with EPERM, and the `unavailable` calls with ENOSYS.
fn install(rules: Rules, unavailable: &[c_long]) -> Result<()> {
    let program = compile(rules, libc::EPERM).map_err(install_error)?;
    seccompiler::apply_filter(&[enosys_prologue(unavailable), program].concat())
        .map_err(install_error)
}

/// The calls that `rules` match are not made, and end with `errno`. Zero reports success.
fn compile(rules: Rules, errno: i32) -> Result<BpfProgram, BackendError> {
    let skip = SeccompAction::Errno(errno as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    SeccompFilter::new(rules, SeccompAction::Allow, skip, architecture)?.try_into()
}

fn install_error(error: impl Into<seccompiler::Error>) -> Failure {
    Reason::Setup.because(format!(
        "cannot install the seccomp filter: {}",
        error.into()
    ))
}

/// Returns the first instructions of a filter. They answer ENOSYS to `calls`, and to all x32 calls, which are the same
/// calls under other numbers.
fn enosys_prologue(calls: &[c_long]) -> BpfProgram {
    const X32: u32 = 0x4000_0000;
    let instruction = |code: u32, k: u32, jf: u8| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let tests = calls
        .iter()
        .map(|call| (libc::BPF_JEQ, *call as u32))
        .chain([(libc::BPF_JGE, X32)]);
    let mut program = vec![instruction(
        libc::BPF_LD | libc::BPF_W | libc::BPF_ABS,
        0,
        0,
    )];
    for (test, number) in tests {
        program.push(instruction(libc::BPF_JMP | test | libc::BPF_K, number, 1));
        program.push(instruction(
            libc::BPF_RET | libc::BPF_K,
            libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32,
            0,
        ));
    }
    program
}
