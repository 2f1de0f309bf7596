//! The `images` table.

use sandboxd_proto::Result;

use super::Store;
use crate::time::now_ms;

impl Store {
    /// Does nothing if the image is already there.
    pub fn add_image(&self, id: &str, config: &str) -> Result<()> {
        self.execute(
            "INSERT OR IGNORE INTO images (id, config, created_ms) VALUES (?, ?, ?)",
            (id, config, now_ms()),
        )
    }

    pub fn image_config(&self, id: &str) -> Result<Option<String>> {
        self.query_optional("SELECT config FROM images WHERE id = ?", [id], |row| {
            row.get(0)
        })
    }
}
