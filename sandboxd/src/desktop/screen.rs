//! A screenshot, as a PNG on standard output.

use std::io::{self, BufWriter};

use sandboxd_proto::Result;
use x11rb::protocol::xproto::{ConnectionExt, ImageFormat, Screen};

use super::{Display, broken};

pub(super) fn capture(Display { link, screen }: &Display) -> Result<()> {
    let Screen {
        root,
        width_in_pixels: width,
        height_in_pixels: height,
        ..
    } = *screen;
    let image = link
        .get_image(ImageFormat::Z_PIXMAP, root, 0, 0, width, height, u32::MAX)
        .map_err(broken)?
        .reply()
        .map_err(broken)?;
    if image.data.len() != 4 * usize::from(width) * usize::from(height) {
        return Err(broken("its screen does not have 24 bits of colour"));
    }
    let pixels = Vec::from_iter(
        image
            .data
            .as_chunks()
            .0
            .iter()
            .flat_map(|[blue, green, red, _]| [*red, *green, *blue]),
    );
    let mut encoder = png::Encoder::new(BufWriter::new(io::stdout()), width.into(), height.into());
    encoder.set_color(png::ColorType::Rgb);
    encoder.set_compression(png::Compression::Fast);
    let mut writer = encoder.write_header().map_err(broken)?;
    writer
        .write_image_data(&pixels)
        .and_then(|()| writer.finish())
        .map_err(broken)
}
