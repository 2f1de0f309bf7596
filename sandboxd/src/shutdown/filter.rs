//! The seccomp filter that keeps a command from sending the daemon an anonymous SIGTERM.
//!
//! Once a user has reached `RLIMIT_SIGPENDING`, the kernel still delivers a signal that was queued or aimed at a thread,
//! but without its sender. It then looks exactly like a `kill` from outside the PID namespace. `kill` and `F_SETSIG` are
//! exempt from that limit, so they need no rule.

use std::mem::offset_of;

use libc::{c_long, seccomp_data, sock_filter};

use crate::intercept::bpf::{give, load, skip_unless};

/// The bit of `seccomp_data.arch` that is clear for the calls of a 32-bit program, which a container can run.
const ARCH_64_BIT: u32 = 0x8000_0000;
/// The calls from this number on belong to the x32 ABI.
const FIRST_X32_CALL: u32 = 0x4000_0000;

/// The numbers that differ between ABIs.
struct Abi {
    tkill: c_long,
    tgkill: c_long,
    sigqueue: c_long,
    thread_sigqueue: c_long,
}

const NATIVE: Abi = Abi {
    tkill: libc::SYS_tkill,
    tgkill: libc::SYS_tgkill,
    sigqueue: libc::SYS_rt_sigqueueinfo,
    thread_sigqueue: libc::SYS_rt_tgsigqueueinfo,
};

const COMPAT: Abi = if cfg!(target_arch = "x86_64") {
    Abi {
        tkill: 238,
        tgkill: 270,
        sigqueue: 178,
        thread_sigqueue: 335,
    }
} else if cfg!(target_arch = "aarch64") {
    Abi {
        tkill: 238,
        tgkill: 268,
        sigqueue: 178,
        thread_sigqueue: 363,
    }
} else {
    NATIVE
};

/// A test of one 32-bit word of `seccomp_data`.
#[derive(Clone, Copy)]
struct Condition {
    offset: usize,
    test: u32,
    value: u32,
}

pub(super) fn install() -> Result<(), seccompiler::Error> {
    let native = rules(&NATIVE);
    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        skip_unless(libc::BPF_JSET, ARCH_64_BIT, native.len() as u8),
    ];
    program.extend(native);
    program.extend(rules(&COMPAT));
    let convert = |sock_filter { code, jt, jf, k }| seccompiler::sock_filter { code, jt, jf, k };
    seccompiler::apply_filter(&Vec::from_iter(program.into_iter().map(convert)))
}

fn rules(abi: &Abi) -> Vec<sock_filter> {
    let is_sigterm = |index| equals(argument(index), libc::SIGTERM as u32);
    // The main thread, whose ID is 1, is the only one that reads the signal.
    let is_daemon = equals(argument(0), 1);
    let pidfd_signal = call(libc::SYS_pidfd_send_signal);
    let refused: [&[Condition]; 8] = [
        &[call(abi.tkill), is_daemon, is_sigterm(1)],
        &[call(abi.tgkill), is_daemon, is_sigterm(2)],
        &[call(abi.thread_sigqueue), is_daemon, is_sigterm(2)],
        // This call takes the ID of any of the daemon's threads, so no target can be allowed.
        &[call(abi.sigqueue), is_sigterm(1)],
        // A pointer to a `siginfo` makes this call a `sigqueue`. Either half of the pointer may be the one that is set.
        &[pidfd_signal, is_sigterm(1), has_any(argument(2), u32::MAX)],
        &[
            pidfd_signal,
            is_sigterm(1),
            has_any(argument(2) + size_of::<u32>(), u32::MAX),
        ],
        &[
            pidfd_signal,
            is_sigterm(1),
            has_any(argument(3), libc::PIDFD_SIGNAL_THREAD),
        ],
        &[
            call(libc::SYS_pidfd_open),
            is_daemon,
            has_any(argument(1), libc::PIDFD_THREAD),
        ],
    ];
    let is_x32 = has_any(offset_of!(seccomp_data, nr), FIRST_X32_CALL);
    let mut steps = refuse_if(&[is_x32], libc::ENOSYS);
    for conditions in refused {
        steps.extend(refuse_if(conditions, libc::EPERM));
    }
    steps.push(give(libc::SECCOMP_RET_ALLOW));
    steps
}

/// Fails the call with `errno` if all `conditions` hold, and otherwise goes on after these steps.
fn refuse_if(conditions: &[Condition], errno: i32) -> Vec<sock_filter> {
    let mut steps = vec![give(libc::SECCOMP_RET_ERRNO | errno as u32)];
    for condition in conditions.iter().rev() {
        let test = skip_unless(condition.test, condition.value, steps.len() as u8);
        steps.splice(..0, [load(condition.offset), test]);
    }
    steps
}

/// The offset of an argument's low half, on a little-endian machine.
fn argument(index: usize) -> usize {
    offset_of!(seccomp_data, args) + index * size_of::<u64>()
}

fn call(number: c_long) -> Condition {
    equals(offset_of!(seccomp_data, nr), number as u32)
}

fn equals(offset: usize, value: u32) -> Condition {
    Condition {
        offset,
        test: libc::BPF_JEQ,
        value,
    }
}

fn has_any(offset: usize, bits: u32) -> Condition {
    Condition {
        offset,
        test: libc::BPF_JSET,
        value: bits,
    }
}
