use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const ACCOUNTING: &str = r#"_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)"#;

fn show(code: &str, value: f64) -> String {
    NumberFormat::parse(code).show_number(value, DateSystem::From1900)
}

#[track_caller]
fn check(cases: &[(&str, f64, &str)]) {
    for &(code, value, expected) in cases {
        assert_eq!(show(code, value), expected, "{value} as {code}");
    }
}

#[test]
fn the_general_format_keeps_fifteen_digits() {
    check(&[
        ("General", 123_456_789_012.0, "123456789012"),
        ("General", 0.1 + 0.2, "0.3"),
        ("General", -7.0, "-7"),
        ("General", 1.5e20, "1.5E+20"),
        ("General", 2e-12, "2E-12"),
        ("General\" kg\"", -2.5, "-2.5 kg"),
        ("@", 1.1, "1.1"),
        ("", 0.0, "0"),
    ]);
}

#[test]
fn decimals_are_rounded_grouped_and_padded() {
    check(&[
        ("0.00", 1.005, "1.01"),
        ("0", 2.5, "3"),
        ("0.00", -0.001, "0.00"),
        ("#,##0.00", -1_234_567.891, "-1,234,567.89"),
        ("#,##0", 999.5, "1,000"),
        ("#.##", 0.5, ".5"),
        (".00", 12.5, "12.50"),
        ("00000", 501.0, "00501"),
        ("000-00-0000", 12_345_678.0, "012-34-5678"),
        ("0.0%", 0.1235, "12.4%"),
        ("0.0\"%\"", 12.0, "12.0%"),
        ("0.0,,\" M\"", 1_250_000.0, "1.3 M"),
        ("#,##0.00\\ [$€-407]", 1234.5, "1,234.50 €"),
        ("\"$\"#,##0", -5.0, "-$5"),
        ("0", 1e20, "100000000000000000000"),
    ]);
}

#[test]
fn the_sign_or_a_condition_picks_the_section() {
    check(&[
        (ACCOUNTING, 1234.5, "$1,234.50"),
        (ACCOUNTING, -1234.5, "$(1,234.50)"),
        (ACCOUNTING, 0.0, "$-"),
        ("0;[Red]-0;;@", -3.0, "-3"),
        ("0;[Red]-0;;@", 0.0, ""),
        ("0.0;@", -3.0, "-3.0"),
        (
            "[<=9999999]###-####;(###) ###-####",
            5_551_234.0,
            "555-1234",
        ),
        (
            "[<=9999999]###-####;(###) ###-####",
            2_125_551_234.0,
            "(212) 555-1234",
        ),
        ("[>=1000]0.0,\"k\";0", -5.0, "-5"),
        ("[<0](0);0", -5.0, "(5)"),
        ("[=1]\"yes\";[=0]\"no\"", 2.0, "2"),
    ]);
    assert_eq!(NumberFormat::parse(ACCOUNTING).show_text("007"), "007");
    assert_eq!(NumberFormat::parse("\"No. \"@").show_text("007"), "No. 007");
}

#[test]
fn exponents_and_fractions_carry_when_they_round_up() {
    check(&[
        ("0.00E+00", 12_345.0, "1.23E+04"),
        ("0.00E+00", -0.000_999_9, "-1.00E-03"),
        ("0.00E+00", 0.0, "0.00E+00"),
        ("##0.0E+0", 12_345.0, "12.3E+3"),
        ("# ?/?", 1.5, "1 1/2"),
        ("# ?/?", -0.25, "-1/4"),
        ("# ?/?", 1.99, "2"),
        ("# ?/?", 0.0, "0"),
        ("# ??/??", std::f64::consts::PI, "3 14/99"),
        ("# ?/16", 2.5, "2 8/16"),
        ("?/100", 1.25, "125/100"),
    ]);
}

#[test]
fn dates_times_and_durations_follow_their_codes() {
    check(&[
        ("yyyy-mm-dd", 45_351.0, "2024-02-29"),
        ("DD.MM.YY", 1.0, "01.01.00"),
        (
            "[$-409]dddd, mmmm d, yyyy;@",
            45_351.75,
            "Thursday, February 29, 2024",
        ),
        ("m/d/yyyy h:mm AM/PM", 45_351.0, "2/29/2024 12:00 AM"),
        (
            "yyyy-mm-dd hh:mm:ss",
            45_351.999_999_9,
            "2024-03-01 00:00:00",
        ),
        ("yyyy\"年\"m\"月\"d\"日\"", 45_351.0, "2024年2月29日"),
        ("mm:ss.00", 61.257 / 86_400.0, "01:01.26"),
        ("[h]:mm", 1.5, "36:00"),
        ("[h]:mm", -0.5, "-12:00"),
        ("yyyy-mm-dd", -1.0, "-1"),
        ("yyyy-mm-dd", 1e9, "1000000000"),
    ]);
    assert_eq!(
        NumberFormat::parse("yyyy-mm-dd").show_number(43_889.0, DateSystem::From1904),
        "2024-02-29"
    );
    assert_eq!(
        DateSystem::From1900.serial_of("2024-02-29T18:00:00Z"),
        Some(45_351.75)
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn a_whole_number_of_cents_keeps_its_digits(cents in 1_u64..1_000_000_000_000_000) {
        let value = cents as f64 / 100.0;
        prop_assert_eq!(show("#,##0.00", value).replace(',', ""), format!("{}.{:02}", cents / 100, cents % 100));
        prop_assert_eq!(show("0%", value), format!("{cents}%"));
        prop_assert_eq!(show("General", value).parse(), Ok(value));
    }

    #[test]
    fn no_code_panics_or_makes_a_long_text(code in r#"([0#?.,%/;@ymdhs"\\_*é\[\]<=1 ]|E\+|AM/PM){0,12}"#, value: f64) {
        prop_assert!(show(&code, value).len() < 5000);
    }
}
