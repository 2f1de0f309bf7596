//! Which images model APIs accept. An API refuses the whole conversation if one image in it is too large or mislabelled.

use imagesize::ImageType;

/// The largest image, in bytes. In base64 it takes 5 MB.
pub const MAX_IMAGE_BYTES: usize = 3_750_000;
const MAX_IMAGE_SIDE: usize = 8000;

/// Returns the media type of an image that model APIs accept, or else what is wrong with it. Reads only the header, and
/// decodes nothing.
pub fn check_image(data: &[u8]) -> Result<&'static str, String> {
    let media_type = match imagesize::image_type(data) {
        Ok(ImageType::Png) => "image/png",
        Ok(ImageType::Jpeg) => "image/jpeg",
        Ok(ImageType::Gif) => "image/gif",
        Ok(ImageType::Webp) => "image/webp",
        _ => return Err("it is not a valid PNG, JPEG, GIF or WebP image".into()),
    };
    let size = imagesize::blob_size(data).map_err(|_| "its header is damaged")?;
    let sides = 1..=MAX_IMAGE_SIDE;
    if !sides.contains(&size.width) || !sides.contains(&size.height) {
        return Err(format!(
            "it is {} by {} pixels, and models accept up to {MAX_IMAGE_SIDE} on each side",
            size.width, size.height
        ));
    }
    if data.len() > MAX_IMAGE_BYTES {
        return Err(format!(
            "it has {} bytes, and models accept up to {MAX_IMAGE_BYTES}",
            data.len()
        ));
    }
    Ok(media_type)
}
