//! The end-to-end tests. They drive the real binary.
//!
//! Tests that need more than Rust, git, curl, python3 and user namespaces are ignored, and `tests/run` runs them. It
//! skips by name what a machine cannot run: `docker`, `as_root`, `subuid`, `oci_tools`, `cgroup`, `gitea`, `grpcurl`, `conda` and
//! `network`. The `kubernetes` tests run under `tests/cluster`, and the `slow` tests are for `tests/run full`.
#![allow(clippy::unwrap_used, reason = "tests")]

/// Runs each case, which takes a `Target`, on every target that has a shell.
macro_rules! with_a_shell {
    ($($case:ident),* $(,)?) => { $(on_targets!($case, kubernetes = Kubernetes);)* };
}

/// Runs each case on every target, including the image without a shell.
macro_rules! everywhere {
    ($($case:ident),* $(,)?) => { $(on_targets!($case, docker_no_shell = NoShell, kubernetes = Kubernetes);)* };
}

/// Runs a case on every target with a shell except Kubernetes, and on any others given. Use it for what a pod refuses.
macro_rules! on_targets {
    ($case:ident $(, $name:ident = $target:ident)*) => {
        mod $case {
            #[test]
            fn local() {
                super::$case(sandboxd_tests::Target::Local);
            }
            on_targets!(@ $case, local_user_as_root = LocalAsUser, docker_debian = Debian, docker_busybox = Busybox,
                docker_read_only = ReadOnly, docker_relay = Relay $(, $name = $target)*);
            in_each_user_mode!(@ $case);
        }
    };
    (@ $case:ident $(, $name:ident = $target:ident)*) => {$(
        #[test]
        #[ignore = "run by tests/run"]
        fn $name() {
            super::$case(sandboxd_tests::Target::$target);
        }
    )*};
}

/// Runs each case with the Debian image on `local`, in the three user modes. The image comes from Docker.
macro_rules! in_each_user_mode {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            in_each_user_mode!(@ $case);
        }
    )*};
    (@ $case:ident) => {
        in_each_user_mode!(@ $case, docker_saved_as_root_reserved = Reserved, docker_saved_as_root_subuid = Subuid,
            docker_saved_as_root_emulated = Emulated);
    };
    (@ $case:ident $(, $name:ident = $mode:ident)+) => {$(
        #[test]
        #[ignore = "run by tests/run"]
        fn $name() {
            super::$case(sandboxd_tests::Target::LocalImage(sandboxd_tests::UserMode::$mode));
        }
    )+};
}

/// Runs each case once on each of the two backends, for behaviour that does not depend on the image.
macro_rules! on_local_and_docker {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            #[test]
            fn local() {
                super::$case(sandboxd_tests::Target::Local);
            }
            on_targets!(@ $case, docker_debian = Debian);
        }
    )*};
}

/// Runs each case on `local`, as root and as an ordinary user, with and without an image, and on Docker.
macro_rules! with_a_mount {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            #[test]
            fn local() {
                super::$case(sandboxd_tests::Target::Local);
            }
            on_targets!(@ $case, local_user_as_root = LocalAsUser, docker_as_root = Debian);
            in_each_user_mode!(@ $case);
        }
    )*};
}

mod agent;
mod api;
mod apply;
mod approvals;
mod build;
mod builtin;
mod catalog;
mod cgroups;
mod commands;
mod conformance;
mod controller;
mod copy;
mod docker;
mod engines;
mod examples;
mod faults;
mod git;
mod hosts;
mod image_store;
mod images;
mod install;
mod kubeconfig;
mod kubernetes;
mod layers;
mod library;
mod local;
mod lsp;
mod mount;
mod network;
mod profiles;
mod programs;
mod reference;
mod released;
mod rules;
mod secrets;
mod snapshots;
mod standalone;
mod toolchains;
mod upgrade;
mod web;
