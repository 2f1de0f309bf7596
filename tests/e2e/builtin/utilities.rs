//! The clock and the calculator.

use std::time::{SystemTime, UNIX_EPOCH};

use sandboxd_tests::{Rig, Sandbox};
use serde_json::json;

fn sandbox() -> Sandbox {
    super::sandbox_with(Rig::default(), "sandbox = false\nutilities = true")
}

#[test]
fn the_time_is_told_and_written_in_any_zone() {
    let sandbox = sandbox();
    let now = || {
        SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap()
            .as_secs()
    };
    let before = now();
    let told = sandbox.data("get_current_time", json!({"timezone_name": "asia/kolkata"}));
    assert!((before..=now()).contains(&told["timestamp"].as_u64().unwrap()));
    assert_eq!(
        [&told["timezone"], &told["utc_offset"]],
        ["Asia/Kolkata", "+05:30"]
    );
    let format = |timestamp: f64, format: &str, zone: &str| {
        sandbox.text(
            "format_datetime",
            json!({"timestamp": timestamp, "format_string": format, "timezone_name": zone}),
        )
    };
    assert_eq!(
        format(
            told["timestamp"].as_f64().unwrap(),
            "%A %F %T",
            "Asia/Kolkata"
        ),
        ["weekday", "date", "time"]
            .map(|field| told[field].as_str().unwrap())
            .join(" ")
    );
    assert_eq!(
        sandbox.text("format_datetime", json!({"timestamp": -1})),
        "1969-12-31 23:59:59"
    );
    assert_eq!(
        format(1_711_846_799.0, "%H:%M %Z", "Europe/Paris"),
        "01:59 CET"
    );
    assert_eq!(
        format(1_711_846_800.0, "%H:%M %Z", "Europe/Paris"),
        "03:00 CEST"
    );
    assert_eq!(
        format(1_700_000_000.25, "%S.%f 100%% %%f 年", "UTC"),
        "20.250000 100% %f 年"
    );

    let refusal = |tool, input| sandbox.failure(tool, input, "invalid_input");
    assert!(
        refusal("get_current_time", json!({"timezone_name": "New York"}))
            .contains("America/New_York")
    );
    assert!(
        refusal(
            "get_current_time",
            json!({"timezone_name": "../../etc/passwd"})
        )
        .contains("no time zone")
    );
    assert!(
        refusal(
            "format_datetime",
            json!({"timestamp": 1_700_000_000_000_i64})
        )
        .contains("milliseconds")
    );
    assert!(
        refusal("format_datetime", json!({"format_string": "%!"}))
            .contains("format_string is wrong")
    );
}

#[test]
fn arithmetic_is_exact_and_bounded() {
    let sandbox = sandbox();
    for (expression, result) in [
        ("0.1 + 0.2", "0.3"),
        ("2^70 + 1", "1180591620717411303425"),
        ("2 ** 3 ** 2", "512"),
        ("-2^2", "-4"),
        ("1/3 * 3", "1"),
        ("1/3", "approx. 0.333333333333, and exactly 1/3"),
        ("20!", "2432902008176640000"),
        ("17 mod 5", "2"),
        ("17 % 5", "2"),
        ("15% of 80", "12"),
        ("1e3 + 1", "1001"),
        ("sqrt(144)", "12"),
        ("sqrt(2)", "approx. 1.41421356237"),
        ("floor(7 / 2)", "3"),
        ("sin(pi / 6)", "approx. 0.5"),
        ("ceil(log10(1000))", "3"),
        ("7 % -3", "-2"),
        ("7.5 mod 2", "1.5"),
        ("-7 // 2", "-4"),
        ("8^(2/3) - 4.25", "-0.25"),
        ("ln(1 + 1e-15)", "approx. 1e-15"),
        ("log10(3000!)", "approx. 9130.61798107"),
        ("1.0001^10000", "approx. 2.71814592683"),
        ("(-1.0001)^10001", "approx. -2.71841774142"),
        ("floor(10^30 / 7)", "142857142857142857142857142857"),
        ("floor(0.99999999999999999)", "0"),
        ("2 * floor(2.5)^2", "8"),
        ("round(sqrt(2) * 100) / 100", "1.41"),
        ("round(log10(1000)) + floor(-pi)", "-1"),
        ("sqrt(4)!", "2"),
        ("sin(pi)", "approx. 0"),
        ("sqrt(2)^2 - 2", "approx. 0"),
        ("1 - cos(0.0001)", "approx. 5e-9"),
        ("round(sin(1)^2 + cos(1)^2)", "1"),
        ("round(1000 * ln(2)^2)", "480"),
    ] {
        assert_eq!(
            sandbox.text("calculate", json!({"expression": expression})),
            result,
            "{expression}"
        );
    }
    for expression in ["9^9^9", "10^20000", "100000000!"] {
        sandbox.failure(
            "calculate",
            json!({"expression": expression}),
            "limit_exceeded",
        );
    }
    for expression in [
        "",
        "1/0",
        "1,5 + 1",
        "log(100)",
        "200 - 15%",
        "1/2pi",
        "6/2(1+2)",
        "5!!",
        "sqrt(-1)",
        "ln(0)",
        "tan(pi/2)",
        "2 +",
        "__import__('os')",
        "nonsense(2)",
        "5 USD to EUR",
        "floor(pi * 10^30)",
        "ceil(sqrt(2)^2)",
        "floor 2.5",
        "sqrt(10^20 + 1) - 10^10",
        "(exp(1e-20) - 1) * 1e20",
        "1 / sin(pi)",
        "floor(sqrt(10^30 + 1) - 10^15)",
    ] {
        sandbox.failure(
            "calculate",
            json!({"expression": expression}),
            "invalid_input",
        );
    }
}

#[test]
fn units_convert_or_are_named_as_unknown() {
    let sandbox = sandbox();
    let input = |value: f64, from: &str, to: &str| json!({"value": value, "from_unit": from, "to_unit": to});
    for (value, from, to, result) in [
        (1.0, "mile", "km", 1.609344),
        (100.0, "celsius", "fahrenheit", 212.0),
        (-40.0, "F", "C", -40.0),
        (0.0, "°C", "K", 273.15),
        (32.0, "f", "c", 0.0),
        (12.0, "in", "cm", 30.48),
        (1.0, "lb", "kg", 0.45359237),
        (36.0, "km/h", "m/s", 10.0),
        (1.0, "m2", "cm2", 10_000.0),
        (1.0, "GiB", "MB", 1073.741824),
        (1.0, "gallon", "liters", 3.785411784),
        (1.0, "nautical miles", "m", 1852.0),
        (90.0, "minutes", "hours", 1.5),
        (60.0, "rpm", "Hz", 1.0),
        (1.0, "Cal", "J", 4184.0),
        (1.0, "m²", "cm2", 10_000.0),
        (1000.0, "mcg", "mg", 1.0),
        (1e-20, "km", "m", 1e-17),
        (1e25, "m", "km", 1e22),
        (1.0, "mbps", "kbps", 1000.0),
        (1.0, "mah", "Ah", 0.001),
        (1.0, "Calorie", "kcal", 1.0),
        (50.0, "Hz", "rad/s", 314.159265358979),
    ] {
        assert_eq!(
            sandbox.data("unit_convert", input(value, from, to))["result"],
            result,
            "{from} to {to}"
        );
    }
    for (from, to, words) in [
        ("smoots of doom", "m", "no unit \"smoots of doom\""),
        ("m", "hex", "no unit \"hex\""),
        ("m", "1) + (2", "no unit"),
        ("mb", "bytes", "mb could be megabit or megabyte"),
        ("gib", "GiB", "gib could be gibibit or gibibyte"),
        ("kg", "m", "cannot convert kg to m"),
        ("USD", "EUR", "USD"),
    ] {
        let text = sandbox.failure("unit_convert", input(1.0, from, to), "invalid_input");
        assert!(text.contains(words), "{text}");
    }
    assert!(
        sandbox
            .failure("unit_convert", input(-500.0, "°C", "K"), "invalid_input")
            .contains("below absolute zero")
    );
    let cups = sandbox.text("unit_convert", input(1.0, "L", "cups"));
    assert!(
        cups.starts_with("1 L ≈ 4.22675283773037 cups") && cups.contains("American"),
        "{cups}"
    );
}
