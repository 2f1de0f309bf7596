//! The worker that decodes an image, and scales or converts it if need be.

use std::io::Cursor;

use bytes::Bytes;
use image::{
    AnimationDecoder, DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader,
    ImageResult, Limits, Rgb, RgbImage,
    codecs::{gif::GifDecoder, jpeg::JpegEncoder, webp::WebPDecoder},
    metadata::Orientation,
};
use sandboxctl_host::worker::{Worker, register_worker};
use sandboxctl_tools::tool::MAX_IMAGE_BYTES;
use sandboxd_proto::{Reason, Result};
use serde::{Deserialize, Serialize};

use super::{Fitted, unchanged};

/// The longest side that every API accepts, even in a conversation with many images.
const MAX_SIDE: u32 = 2000;
const MAX_DECODED_BYTES: u64 = 512 << 20;
const JPEG_QUALITY: u8 = 85;

static WORKER: Worker<(), Answer> = Worker {
    name: "image decoder",
    cpu_seconds: 30,
    work: |(), data| match convert(data) {
        Ok(answer) => answer,
        Err(ImageError::Limits(_)) => Answer::TooLarge,
        Err(_) => Answer::Damaged,
    },
};
register_worker!(WORKER);

#[derive(Deserialize, Serialize)]
enum Answer {
    Unchanged {
        media_type: String,
    },
    Converted {
        media_type: String,
        /// The new image, in hexadecimal.
        data: String,
        change: String,
    },
    TooLarge,
    Damaged,
}

pub(super) async fn fit(original: Bytes) -> Result<Fitted> {
    let damaged = || {
        Reason::InvalidInput
            .because("the image is damaged or cut off")
            .hint("create it again, or convert it to PNG with a command")
    };
    match WORKER.run((), original.to_vec()).await? {
        Some(Answer::Unchanged { media_type }) => Ok(unchanged(original, &media_type)),
        Some(Answer::Converted {
            media_type,
            data,
            change,
        }) => {
            let data = hex::decode(data).map_err(|_| damaged())?;
            Ok(Fitted {
                change: Some(change),
                ..unchanged(data.into(), &media_type)
            })
        }
        Some(Answer::Damaged) => Err(damaged()),
        Some(Answer::TooLarge) | None => Err(Reason::LimitExceeded
            .because("the image takes too much memory or time to decode")
            .hint("crop it or scale it down with a command")),
    }
}

fn convert(data: &[u8]) -> ImageResult<Answer> {
    let format = image::guess_format(data)?;
    let mut image = decode(data, format)?;
    let width = image.width();
    let height = image.height();
    if width == 0 || height == 0 {
        return Ok(Answer::Damaged);
    }
    let is_animated = is_animated(data, format)?;
    let is_oversized = width.max(height) > MAX_SIDE;
    // The decoder fills in the rest of a JPEG that is cut off. An API's decoder may refuse it.
    let lacks_end = format == ImageFormat::Jpeg && !data.ends_with(b"\xff\xd9");
    if !is_oversized && !is_animated && !lacks_end && data.len() <= MAX_IMAGE_BYTES {
        let media_type = format.to_mime_type().into();
        return Ok(Answer::Unchanged { media_type });
    }

    if is_oversized {
        image = image.thumbnail(MAX_SIDE, MAX_SIDE);
    }
    let (mut encoded, mut media_type) = encode(&image, format)?;
    while encoded.len() > MAX_IMAGE_BYTES {
        let side = image.width().max(image.height()) * 3 / 4;
        image = image.thumbnail(side, side);
        (encoded, media_type) = encode(&image, format)?;
    }
    let subject = if is_animated { "Its first frame" } else { "It" };
    let mut change = format!("{subject} is shown as {media_type}");
    if image.width() != width || image.height() != height {
        change += &format!(
            ", scaled from {width} by {height} to {} by {} pixels",
            image.width(),
            image.height()
        );
    }
    Ok(Answer::Converted {
        media_type: media_type.into(),
        data: hex::encode(encoded),
        change: format!("{change}, to fit what models accept"),
    })
}

/// Decodes the first frame, and turns it upright, because a copy loses the metadata that says how to turn it.
fn decode(data: &[u8], format: ImageFormat) -> ImageResult<DynamicImage> {
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODED_BYTES);
    let mut reader = ImageReader::with_format(Cursor::new(data), format);
    reader.limits(limits.clone());
    let mut decoder = reader.into_decoder()?;
    limits.reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// Some APIs refuse an animation.
fn is_animated(data: &[u8], format: ImageFormat) -> ImageResult<bool> {
    Ok(match format {
        ImageFormat::Gif => {
            let mut frames = GifDecoder::new(Cursor::new(data))?.into_frames();
            frames.nth(1).is_some()
        }
        ImageFormat::WebP => WebPDecoder::new(Cursor::new(data))?.has_animation(),
        _ => false,
    })
}

/// Prefers PNG, which keeps text sharp, unless the original is a JPEG or the PNG would be too large.
fn encode(image: &DynamicImage, original: ImageFormat) -> ImageResult<(Vec<u8>, &'static str)> {
    if original != ImageFormat::Jpeg {
        let mut png = Cursor::new(Vec::new());
        image.write_to(&mut png, ImageFormat::Png)?;
        if png.get_ref().len() <= MAX_IMAGE_BYTES {
            return Ok((png.into_inner(), "image/png"));
        }
    }
    let mut jpeg = Vec::new();
    JpegEncoder::new_with_quality(&mut jpeg, JPEG_QUALITY).encode_image(&on_white(image))?;
    Ok((jpeg, "image/jpeg"))
}

/// JPEG has no transparency. Without a background, dark text on a transparent image would be black on black.
fn on_white(image: &DynamicImage) -> RgbImage {
    if !image.has_alpha() {
        return image.to_rgb8();
    }
    let image = image.to_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        Rgb([red, green, blue].map(|value| (value * alpha / 255 + 255 - alpha) as u8))
    })
}

#[cfg(test)]
mod tests {
    use image::{Frame, Rgba, RgbaImage, codecs::gif::GifEncoder};

    use super::*;

    fn encoded(width: u32, height: u32, format: ImageFormat) -> Vec<u8> {
        let mut data = Cursor::new(Vec::new());
        let image = DynamicImage::new_rgb8(width, height);
        image.write_to(&mut data, format).unwrap();
        data.into_inner()
    }

    fn converted(data: &[u8]) -> (DynamicImage, String) {
        let Ok(Answer::Converted { data, change, .. }) = convert(data) else {
            panic!("the image was not converted");
        };
        let image = image::load_from_memory(&hex::decode(data).unwrap()).unwrap();
        (image, change)
    }

    #[test]
    fn each_format_is_scaled_only_past_the_limit() {
        use ImageFormat::{Gif, Jpeg, Png, WebP};
        for format in [Png, Jpeg, Gif, WebP] {
            let fitting = convert(&encoded(2000, 1, format));
            assert!(
                matches!(fitting, Ok(Answer::Unchanged { .. })),
                "{format:?}"
            );
            let (image, _) = converted(&encoded(9000, 1, format));
            assert_eq!((image.width(), image.height()), (2000, 1), "{format:?}");
        }
    }

    #[test]
    fn an_animation_becomes_its_first_frame() {
        let colours = [Rgba([255, 0, 0, 255]), Rgba([0, 0, 255, 255])];
        let frames = colours.map(|colour| Frame::new(RgbaImage::from_pixel(2, 2, colour)));
        let mut gif = Vec::new();
        GifEncoder::new(&mut gif).encode_frames(frames).unwrap();
        let (image, change) = converted(&gif);
        assert_eq!(*image.to_rgba8().get_pixel(0, 0), colours[0]);
        assert!(change.starts_with("Its first frame is shown as image/png"));
    }

    #[test]
    fn a_jpeg_that_is_cut_off_is_never_passed_on() {
        let whole = encoded(200, 200, ImageFormat::Jpeg);
        let answer = convert(&whole[..whole.len() - 100]);
        assert!(!matches!(answer, Ok(Answer::Unchanged { .. })));
    }

    #[test]
    fn transparency_becomes_white() {
        let image = on_white(&DynamicImage::new_rgba8(1, 1));
        assert_eq!(*image.get_pixel(0, 0), Rgb([255; 3]));
    }
}
