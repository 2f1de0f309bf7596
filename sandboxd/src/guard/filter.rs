//! The seccomp filter that sends calls to the guard's broker.

use libc::sock_filter;

use crate::intercept::{
    bpf::{give, load, load_argument, skip_unless, when_equal},
    limits,
    request::{NAMING_CALLS, OPEN_CALLS, RENAME_CALLS},
};

/// The flags with which `open` can change or create a file. `O_TRUNC` empties a file even with `O_RDONLY`.
const WRITE_FLAGS: i32 = libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC;
/// With these, `open` gives no access to a file, or makes one that has no name. That name is checked when it is linked.
const HARMLESS_FLAGS: i32 = libc::O_PATH | (libc::O_TMPFILE & !libc::O_DIRECTORY);

/// The filter. It relies on the one in [`crate::seccomp`] to refuse other architectures, `openat2` and io_uring.
pub(super) fn program() -> Vec<sock_filter> {
    let notify = give(libc::SECCOMP_RET_USER_NOTIF);
    let allow = give(libc::SECCOMP_RET_ALLOW);
    let mut program = vec![load(std::mem::offset_of!(libc::seccomp_data, nr))];
    for call in NAMING_CALLS.iter().chain(RENAME_CALLS) {
        program.extend(when_equal(*call, &[notify]));
    }
    for (call, flags_index) in OPEN_CALLS {
        let steps = [
            load_argument(*flags_index),
            skip_unless(libc::BPF_JSET, HARMLESS_FLAGS as u32, 1),
            allow,
            skip_unless(libc::BPF_JSET, WRITE_FLAGS as u32, 1),
            notify,
            allow,
        ];
        program.extend(when_equal(*call, &steps));
    }
    // The broker cannot read the memory of a process that is not dumpable, such as ssh-agent. So that request is ignored.
    let report_success = give(libc::SECCOMP_RET_ERRNO);
    let steps = [
        load_argument(0),
        skip_unless(libc::BPF_JEQ, libc::PR_SET_DUMPABLE as u32, 1),
        report_success,
        allow,
    ];
    program.extend(when_equal(libc::SYS_prctl, &steps));
    program.extend(limits::filter_steps());
    program.push(allow);
    program
}
