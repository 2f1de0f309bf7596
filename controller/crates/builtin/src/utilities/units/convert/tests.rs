use proptest::{prelude::*, sample::select, test_runner::RngSeed};

use super::*;

#[track_caller]
fn check(cases: &[(f64, &str, &str, f64)]) {
    for &(value, from, to, expected) in cases {
        let result = convert(value, from, to)
            .map(|conversion| conversion.result)
            .map_err(|error| error.message);
        assert_eq!(result, Ok(expected), "{value} {from} to {to}");
    }
}

#[track_caller]
fn check_refusals(cases: &[(f64, &str, &str, &str)]) {
    for &(value, from, to, words) in cases {
        let result = convert(value, from, to)
            .map(|conversion| conversion.result)
            .map_err(|error| error.message);
        assert!(
            result
                .as_ref()
                .is_err_and(|message| message.contains(words)),
            "{from} to {to}: {result:?}"
        );
    }
}

#[test]
fn a_symbol_in_the_wrong_case_is_read_where_one_unit_is_customary() {
    check(&[
        (1.0, "mbps", "kbps", 1000.0),
        (8.0, "Mbps", "MB/s", 1.0),
        (1.0, "MBps", "Mbps", 8.0),
        (1.0, "mah", "Ah", 0.001),
        (1.0, "ghz", "mhz", 1000.0),
        (1.0, "mHz", "Hz", 0.001),
        (1.0, "KG", "G", 1000.0),
        (1.0, "KM", "M", 1000.0),
        (1.0, "MM", "CM", 0.1),
        (1.0, "MIN", "S", 60.0),
        (1.0, "kwh", "kj", 3600.0),
        (1.0, "MW", "mW", 1e9),
        (1.0, "MOhm", "mOhm", 1e9),
        (1.0, "GB", "KB", 1e6),
        (1.0, "Gb", "MB", 125.0),
        (1.0, "kpa", "pa", 1000.0),
        (1.0, "Miles", "FEET", 5280.0),
    ]);
}

#[test]
fn a_spelling_with_two_readings_is_refused_and_both_are_named() {
    check_refusals(&[
        (1.0, "gib", "GiB", "gib could be gibibit or gibibyte"),
        (1.0, "kb", "bytes", "kb could be kilobit or kilobyte"),
        (1.0, "mb/s", "kB/s", "megabit/second or megabyte/second"),
        (1.0, "MBPS", "kbps", "megabit/second or megabyte/second"),
        (1.0, "mBps", "kbps", "megabit/second or megabyte/second"),
        (1.0, "mw", "W", "megawatt or milliwatt"),
        (1.0, "mwh", "kWh", "megawatt hour or milliwatt hour"),
        (1.0, "ML", "L", "megaliter or milliliter"),
        (1.0, "Mg", "g", "megagram or milligram"),
        (1.0, "mohm", "ohm", "megaohm or milliohm"),
        (1.0, "calories", "kJ", "food calorie or small calorie"),
        (1.0, "tons", "kg", "long ton or short ton or tonne"),
        (1.0, "g", "gr", "gr could be grain or gram"),
        (1.0, "W/m*K", "W/(m*K)", "below the line"),
    ]);
}

#[test]
fn the_other_side_decides_between_units_of_different_kinds() {
    check(&[
        (100.0, "C", "F", 212.0),
        (3600.0, "C", "Ah", 1.0),
        (1.0, "F", "µF", 1e6),
        (8.0, "oz", "cup", 1.0),
        (16.0, "oz", "lb", 1.0),
        (72.0, "pt", "in", 1.0),
        (2.0, "pt", "qt", 1.0),
        (1.0, "mb", "hPa", 1.0),
        (1.0, "kt", "km/h", 1.852),
        (1.0, "g", "m/s²", 9.80665),
        (1.0, "ft-lb", "Nm", 1.355_817_948_331_4),
        (100.0, "rad", "Gy", 1.0),
        (1.0, "Calorie", "kcal", 1.0),
        (1.0, "cal", "J", 4.184),
    ]);
}

#[test]
#[allow(clippy::approx_constant, reason = "results have 15 digits")]
fn a_cycle_is_one_turn() {
    check(&[
        (1.0, "Hz", "rad/s", 6.283_185_307_179_59),
        (1.0, "kHz", "deg/s", 360_000.0),
        (60.0, "rpm", "Hz", 1.0),
        (1.0, "rev/s", "hertz", 1.0),
        (60.0, "RPM", "1/s", 1.0),
        (180.0, "°", "rad", 3.141_592_653_589_79),
    ]);
    check_refusals(&[
        (1.0, "1/s", "rad/s", "different things"),
        (1.0, "degrees", "%", "different things"),
    ]);
}

#[test]
fn temperatures_have_a_zero_and_differences_have_none() {
    check(&[
        (-273.15, "°C", "K", 0.0),
        (98.6, "degrees Fahrenheit", "deg C", 37.0),
        (0.0, "℃", "°R", 491.67),
        (1000.0, "mK", "celsius", -272.15),
        (-500.0, "delta_C", "delta_F", -900.0),
        (10.0, "°C/min", "°F/min", 18.0),
        (1.0, "J/(g·°C)", "J/kg K", 1000.0),
    ]);
    check_refusals(&[
        (-500.0, "°C", "K", "below absolute zero"),
        (-460.0, "F", "C", "below absolute zero"),
        (-1.0, "K", "K", "below absolute zero"),
    ]);
}

#[test]
fn expressions_are_read_as_people_write_them() {
    check(&[
        (1.0, "miles per hour", "km h-1", 1.609344),
        (1.0, "sq. ft.", "square inches", 144.0),
        (1.0, "dm2", "cm**2", 100.0),
        (1.0, "cubic metres", "litres", 1000.0),
        (1.0, "kilowatt-hours", "MJ", 3.6),
        (1.0, "pounds per square inch", "psi", 1.0),
        (1.0, "imperial gallon", "L", 4.54609),
        (1.0, "fl. oz.", "ml", 29.573_529_562_5),
        (1.0, "light years", "m", 9.460_730_472_580_8e15),
        (1.0, "year", "months", 12.0),
        (1.0, "PiB", "B", 1_125_899_906_842_624.0),
        (5.0, "L/100km", "km/L", 20.0),
        (30.0, "mpg", "L/100 km", 7.840_486_111_111_11),
        (5.0, "min/km", "km/h", 12.0),
    ]);
}

#[test]
fn what_is_no_conversion_is_refused() {
    check_refusals(&[
        (1.0, "kg", "N", "different things"),
        (1.0, "Gy", "Sv", "different things"),
        (3.0, "dB", "%", "different things"),
        (1.0, "Hz", "s", "different things"),
        (0.0, "mpg", "L/100km", "infinite"),
        (1e300, "Qm", "qm", "too large"),
        (1e-300, "qm", "Qm", "too small"),
        (1.0, "5 kg", "g", "no unit"),
        (1.0, "m/0s", "m/s", "no unit"),
        (1.0, "(m^9)^9", "m", "no unit"),
        (1.0, "m/", "m", "no unit"),
        (1.0, "", "m", "no unit"),
    ]);
}

#[test]
fn a_result_says_whether_it_is_rounded_and_what_it_assumes() {
    assert!(
        convert(1.0, "mi", "km").unwrap().is_exact && !convert(1.0, "km", "mi").unwrap().is_exact
    );
    assert_eq!(convert(1.0, "cups", "gal").unwrap().notes.len(), 1);
    assert!(convert(1.0, "month", "days").unwrap().notes[0].contains("365.2425"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn losing_the_letter_case_never_changes_a_result(
        (symbol, name) in select(&[
            ("mm", "meter"), ("km", "meter"), ("mg", "gram"), ("mL", "liter"), ("ms", "second"), ("mA", "ampere"),
            ("mV", "volt"), ("kV", "volt"), ("mW", "watt"), ("MW", "watt"), ("MHz", "hertz"), ("mAh", "coulomb"),
            ("MWh", "joule"), ("MJ", "joule"), ("MPa", "pascal"), ("mPa", "pascal"), ("MB", "bit"), ("Mb", "bit"),
            ("GiB", "bit"), ("kB", "bit"), ("Mbps", "bit/second"), ("mF", "farad"), ("pF", "farad"), ("mSv", "sievert"),
        ][..]),
        value in 1..1000_i32,
    ) {
        let expected = convert(value.into(), symbol, name).unwrap().result;
        match convert(value.into(), &symbol.to_lowercase(), name) {
            Ok(conversion) => prop_assert_eq!(conversion.result, expected),
            Err(error) => prop_assert!(error.message.contains("could be"), "{}", error.message),
        }
    }

    #[test]
    fn no_expression_panics(text in r"([mkKsgC°µ²/*^()\-. 019e]|per|sq){0,10}", value: f64) {
        if let Ok(conversion) = convert(value, &text, &text) {
            prop_assert!((conversion.result - value).abs() <= value.abs() * 1e-14);
        }
    }
}
