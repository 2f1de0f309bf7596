//! Fits an image to what model APIs accept. The image is hostile, so it is decoded in a worker process.
//!
//! Decoding needs the cargo feature `pages`. Without it, an image is judged by its header, and is never scaled.

#[cfg(feature = "pages")]
mod scale;

use bytes::Bytes;
use sandboxctl_tools::tool::check_image;
use sandboxd_proto::{Reason, Result, controller::Image};

/// An image that model APIs accept.
pub struct Fitted {
    pub image: Image,
    /// How the image differs from the original, as a sentence for the model. `None` if it is the original.
    pub change: Option<String>,
}

/// Returns the image unchanged if model APIs accept it, and otherwise a copy that they do.
pub async fn fit(data: Bytes) -> Result<Fitted> {
    #[cfg(feature = "pages")]
    match scale::fit(data.clone()).await {
        // No worker can start from a shared library.
        Err(failure) if failure.reason == Reason::Setup => {}
        result => return result,
    }
    match check_image(&data) {
        Ok(media_type) => Ok(unchanged(data, media_type)),
        Err(problem) => Err(Reason::LimitExceeded
            .because(problem)
            .hint("this build cannot scale images, so scale or convert it with a command")),
    }
}

fn unchanged(data: Bytes, media_type: &str) -> Fitted {
    Fitted {
        image: Image {
            media_type: media_type.into(),
            data,
        },
        change: None,
    }
}
