//! A screenshot, as a PNG on standard output.

use std::io::{self, BufWriter};

use sandboxd_proto::Result;
use x11rb::protocol::xproto::{ConnectionExt, ImageFormat, Screen};

use super::{Display, desktop_error};

pub(super) fn capture(Display { connection, screen }: &Display) -> Result<()> {
    let Screen {
        root,
        width_in_pixels: width,
        height_in_pixels: height,
        ..
    } = *screen;
    let image = connection
        .get_image(ImageFormat::Z_PIXMAP, root, 0, 0, width, height, u32::MAX)
        .map_err(desktop_error)?
        .reply()
        .map_err(desktop_error)?;
    if image.data.len() != 4 * usize::from(width) * usize::from(height) {
        return Err(desktop_error("its screen does not have 24 bits of colour"));
    }
    let (bgrx, _) = image.data.as_chunks();
    let pixels: Vec<u8> = bgrx
        .iter()
        .flat_map(|[blue, green, red, _]| [*red, *green, *blue])
        .collect();
    let mut encoder = png::Encoder::new(BufWriter::new(io::stdout()), width.into(), height.into());
    encoder.set_color(png::ColorType::Rgb);
    encoder.set_compression(png::Compression::Fast);
    let mut writer = encoder.write_header().map_err(desktop_error)?;
    writer.write_image_data(&pixels).map_err(desktop_error)?;
    writer.finish().map_err(desktop_error)
}
