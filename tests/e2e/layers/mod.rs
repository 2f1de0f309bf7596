//! What is particular to `local` sandboxes that are made of layers: images and their users, and shared snapshots.

/// Runs each case on `local`: without an image as root and as an ordinary user, and with one in each user mode.
macro_rules! on_local_layers {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            #[test]
            fn local() {
                super::$case(sandboxd_tests::Target::Local);
            }
            on_targets!(@ $case, local_user_as_root = LocalAsUser);
            in_each_user_mode!(@ $case);
        }
    )*};
}

mod images;
mod renames;
mod sharing;
mod users;
