//! The macro that lets `profile.rs` declare each option once.

/// Defines `Profile` and `Options` from one list of fields. Each field starts with a word that says where it goes:
///
/// - `profile`: only in `Profile`.
/// - `derived`: only in `Options`. `Profile::options` computes it.
/// - `shared`: in both, and copied as it is. Its attributes apply only to `Profile`.
///
/// `#[serde(flatten)]` would need no macro, but it loses the line numbers of errors and cannot reject unknown keys.
macro_rules! declare_options {
    // Each of the first three rules moves one field to the lists of the two structs.
    (@sort [$($profile:tt)*] $options:tt $shared:tt $(#[$attribute:meta])* profile $name:ident: $type:ty, $($rest:tt)*) => {
        declare_options!(@sort [$($profile)* $(#[$attribute])* pub $name: $type,] $options $shared $($rest)*);
    };
    (@sort $profile:tt [$($options:tt)*] $shared:tt $(#[$attribute:meta])* derived $name:ident: $type:ty, $($rest:tt)*) => {
        declare_options!(@sort $profile [$($options)* $(#[$attribute])* pub $name: $type,] $shared $($rest)*);
    };
    (
        @sort [$($profile:tt)*] [$($options:tt)*] [$($shared:ident)*]
        $(#[$attribute:meta])* shared $name:ident: $type:ty, $($rest:tt)*
    ) => {
        declare_options!(
            @sort [$($profile)* $(#[$attribute])* pub $name: $type,] [$($options)* pub $name: $type,] [$($shared)* $name]
            $($rest)*
        );
    };
    (@sort [$($profile:tt)*] [$($options:tt)*] [$($shared:ident)*]) => {
        /// One `[profile.NAME]` table, as the operator wrote it.
        #[derive(Clone, Default, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Profile {
            $($profile)*
        }

        /// The settings that shape a catalog of tools. A sandbox stores them as JSON, so the field names are a format.
        #[derive(Clone, Debug, Default, serde::Deserialize, serde::Serialize)]
        #[serde(default)]
        pub struct Options {
            $($options)*
        }

        impl Profile {
            /// The `shared` fields, with a default for each `derived` one.
            fn shared_options(&self) -> Options {
                Options {
                    $($shared: Clone::clone(&self.$shared),)*
                    ..Options::default()
                }
            }
        }
    };
    (fields { $($fields:tt)* }) => {
        declare_options!(@sort [] [] [] $($fields)*);
    };
}

pub(crate) use declare_options;
