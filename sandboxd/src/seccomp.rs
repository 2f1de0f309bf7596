//! The system calls that a sandbox may not make.

use std::collections::BTreeMap;

use libc::c_long;
use sandboxd_proto::{Reason, Result};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, sock_filter,
};

/// For each call, the rules of which any one refuses it. No rule at all refuses it always.
type Rules = BTreeMap<c_long, Vec<SeccompRule>>;

/// The same on every architecture, and newer than the `libc` crate on some.
const SYS_FCHMODAT2: c_long = 452;

/// Their arguments lie in memory, where no filter sees them. Programs that are told "no such call" use the older ones.
const OPAQUE: [c_long; 4] = [
    libc::SYS_clone3,
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
];

/// Ways to new privileges, and parts of the kernel that namespaces do not divide.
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
    libc::SYS_reboot,
    libc::SYS_request_key,
    libc::SYS_setns,
    libc::SYS_swapoff,
    libc::SYS_swapon,
    libc::SYS_syslog,
    libc::SYS_umount2,
    libc::SYS_userfaultfd,
];

/// The filter of a `local` sandbox.
pub(crate) fn confine() -> Result<()> {
    let rules = || {
        let mut rules: Rules = FORBIDDEN.iter().map(|call| (*call, Vec::new())).collect();
        for call in [libc::SYS_clone, libc::SYS_unshare] {
            rules.insert(
                call,
                vec![SeccompRule::new(vec![has_bits(
                    0,
                    libc::CLONE_NEWUSER as u64,
                )?])?],
            );
        }
        let types_on_a_terminal =
            [libc::TIOCSTI, libc::TIOCLINUX].map(|request| equals(1, request));
        rules.insert(
            libc::SYS_ioctl,
            types_on_a_terminal.into_iter().collect::<Result<_, _>>()?,
        );
        // A virtual machine's sockets to its host belong to no network namespace.
        rules.insert(libc::SYS_socket, vec![equals(0, libc::AF_VSOCK as u64)?]);
        Ok(rules)
    };
    install(rules(), &OPAQUE)
}

/// The filter of a sandbox that shares a host folder, where a setuid file would outlive it.
pub(crate) fn forbid_setuid_files() -> Result<()> {
    // Each call, where its mode is, and where its flags are if they say whether a file is made.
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
    let rules = calls.into_iter().map(|(call, mode, flags)| {
        let mut rules = Vec::new();
        for bit in [libc::S_ISUID, libc::S_ISGID] {
            let special = has_bits(mode, bit.into())?;
            let Some(flags) = flags else {
                rules.push(SeccompRule::new(vec![special])?);
                continue;
            };
            for creates in [libc::O_CREAT, libc::O_TMPFILE] {
                rules.push(SeccompRule::new(vec![
                    special.clone(),
                    has_bits(flags, creates as u64)?,
                ])?);
            }
        }
        Ok((call, rules))
    });
    install(
        rules.collect(),
        &[&OPAQUE[1..], &[libc::SYS_openat2]].concat(),
    )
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

/// Refuses what `rules` match with EPERM, and the `absent` calls with ENOSYS.
fn install(rules: Result<Rules, BackendError>, absent: &[c_long]) -> Result<()> {
    let apply = || -> Result<(), seccompiler::Error> {
        let refuse = SeccompAction::Errno(libc::EPERM as u32);
        let filter = SeccompFilter::new(
            rules?,
            SeccompAction::Allow,
            refuse,
            std::env::consts::ARCH.try_into()?,
        )?;
        seccompiler::apply_filter(&[hide(absent), BpfProgram::try_from(filter)?].concat())
    };
    apply().map_err(|error| {
        Reason::Setup.because(format!("cannot install the seccomp filter: {error}"))
    })
}

/// A start for a program. It also hides the x32 calls, which are the same calls under other numbers.
fn hide(calls: &[c_long]) -> BpfProgram {
    const X32: u32 = 0x4000_0000;
    let step = |code: u32, k: u32, jf: u8| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let tests = calls
        .iter()
        .map(|call| (libc::BPF_JEQ, *call as u32))
        .chain([(libc::BPF_JGE, X32)]);
    let mut program = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for (test, number) in tests {
        program.push(step(libc::BPF_JMP | test | libc::BPF_K, number, 1));
        program.push(step(
            libc::BPF_RET | libc::BPF_K,
            libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32,
            0,
        ));
    }
    program
}
