//! `read` returns only images that model APIs accept.

use std::io::Cursor;

use base64::{Engine, prelude::BASE64_STANDARD};
use sandboxd_tests::Rig;
use serde_json::json;

use super::sandbox_with;

fn png(width: u32, height: u32, pixels: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, width, height);
    encoder.set_color(png::ColorType::Rgb);
    encoder.set_compression(png::Compression::Fastest);
    let mut writer = encoder.write_header().unwrap();
    writer.write_image_data(pixels).unwrap();
    writer.finish().unwrap();
    bytes
}

pub(crate) fn blank_png(width: u32, height: u32) -> Vec<u8> {
    png(width, height, &vec![0; (width * height * 3) as usize])
}

#[test]
fn a_tall_image_is_scaled_and_the_note_says_so() {
    let sandbox = sandbox_with(Rig::default(), "");
    sandbox.put(&[("tall.png", &blank_png(60, 12_000)[..])]);
    let result = sandbox.call("read", json!({"path": "tall.png"}));
    let text = result["text"].as_str().unwrap();
    assert!(
        text.contains("scaled from 60 by 12000 to 10 by 2000 pixels"),
        "{text}"
    );
    let shown = BASE64_STANDARD.decode(result["images"][0]["data"].as_str().unwrap());
    let reader = png::Decoder::new(Cursor::new(shown.unwrap())).read_info();
    assert_eq!(reader.unwrap().info().size(), (10, 2000));
}

#[test]
fn an_image_that_is_too_large_in_base64_is_compressed() {
    let mut state = 1_u32;
    let mut noise = vec![0; 1150 * 1150 * 3];
    for byte in &mut noise {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        *byte = (state >> 24) as u8;
    }
    let original = png(1150, 1150, &noise);
    assert!(BASE64_STANDARD.encode(&original).len() > 5 << 20);

    let sandbox = sandbox_with(Rig::default(), "");
    sandbox.put(&[("noise.png", &original[..])]);
    let result = sandbox.call("read", json!({"path": "noise.png"}));
    let text = result["text"].as_str().unwrap();
    assert!(text.contains("It is shown as image/jpeg"), "{text}");
    assert_eq!(result["images"][0]["media_type"], "image/jpeg");
    assert!(result["images"][0]["data"].as_str().unwrap().len() <= 5_000_000);
}

#[test]
fn an_image_that_cannot_be_decoded_is_an_error() {
    let whole = blank_png(100, 100);
    // A GIF of a few bytes that claims to be 65535 by 65535 pixels.
    let huge =
        b"GIF89a\xff\xff\xff\xff\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;";
    let sandbox = sandbox_with(Rig::default(), "");
    sandbox.put(&[("cut.png", &whole[..whole.len() / 2]), ("huge.gif", huge)]);
    for (path, reason, cause) in [
        ("cut.png", "invalid_input", "damaged"),
        ("huge.gif", "limit_exceeded", "too much memory"),
    ] {
        let text = sandbox.failure("read", json!({"path": path}), reason);
        assert!(text.contains(path) && text.contains(cause), "{text}");
    }
}
