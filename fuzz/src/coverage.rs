//! Counts the edges of control flow that have been taken. LLVM's `trace-pc-guard` calls the two functions here.
#![allow(unsafe_code, reason = "the compiler knows them by name")]

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

static EDGES: AtomicU64 = AtomicU64::new(0);

pub(crate) fn edges() -> u64 {
    EDGES.load(Relaxed)
}

#[unsafe(no_mangle)]
extern "C" fn __sanitizer_cov_trace_pc_guard_init(_first: *mut u32, _end: *mut u32) {}

/// Each edge has a word of its own, which starts as zero.
#[unsafe(no_mangle)]
extern "C" fn __sanitizer_cov_trace_pc_guard(taken: &AtomicU32) {
    if taken.load(Relaxed) == 0 {
        taken.store(1, Relaxed);
        EDGES.fetch_add(1, Relaxed);
    }
}
