//! The instructions that seccomp filters are built from.

use libc::{c_long, sock_filter};

/// Runs `steps`, which must end the filter, if the loaded value is `call`.
pub(crate) fn when_equal(call: c_long, steps: &[sock_filter]) -> Vec<sock_filter> {
    [
        &[skip_unless(libc::BPF_JEQ, call as u32, steps.len() as u8)],
        steps,
    ]
    .concat()
}

pub(crate) fn skip_unless(test: u32, value: u32, steps: u8) -> sock_filter {
    sock_filter {
        code: (libc::BPF_JMP | test | libc::BPF_K) as u16,
        jt: 0,
        jf: steps,
        k: value,
    }
}

/// Loads the low half of an argument, on a little-endian machine.
pub(crate) fn load_argument(index: usize) -> sock_filter {
    load(std::mem::offset_of!(libc::seccomp_data, args) + index * size_of::<u64>())
}

pub(crate) fn load(offset: usize) -> sock_filter {
    sock_filter {
        code: (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS) as u16,
        jt: 0,
        jf: 0,
        k: offset as u32,
    }
}

pub(crate) fn give(action: u32) -> sock_filter {
    sock_filter {
        code: (libc::BPF_RET | libc::BPF_K) as u16,
        jt: 0,
        jf: 0,
        k: action,
    }
}
