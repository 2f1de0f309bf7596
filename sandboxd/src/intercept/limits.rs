//! Keeps processes from setting the daemon's resource limits. One that shares its user could kill it with a CPU limit.

use libc::{c_long, seccomp_notif, sock_filter};
use rustix::io::Errno;

use super::{
    bpf::{give, load_argument, skip_unless, when_equal},
    caller::Caller,
    listener::Listener,
};

/// The part of a filter that selects the calls that may set a limit of another process. The call's number must be loaded.
pub(crate) fn filter_steps() -> Vec<sock_filter> {
    let unless_own_limit = [
        load_argument(0),
        skip_unless(libc::BPF_JEQ, 0, 1),
        give(libc::SECCOMP_RET_ALLOW),
        give(libc::SECCOMP_RET_USER_NOTIF),
    ];
    when_equal(libc::SYS_prlimit64, &unless_own_limit)
}

/// Answers a call that [`filter_steps`] has selected. Returns false, and does nothing, for any other call.
pub(crate) fn answer(listener: &Listener, call: &seccomp_notif) -> bool {
    if c_long::from(call.data.nr) != libc::SYS_prlimit64 {
        return false;
    }
    let [target, _, new_limit, ..] = call.data.args;
    let target = Caller {
        thread_id: target as u32,
    };
    if new_limit != 0 && target.is_daemon() {
        listener.answer(call.id, Err(Errno::PERM));
    } else {
        listener.proceed(call.id);
    }
    true
}
