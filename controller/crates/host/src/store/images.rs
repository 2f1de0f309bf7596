//! The `images` table, and the claims that teams have on images.

use sandboxd_proto::{Result, controller::StoredImage};

use super::Store;
use crate::time::now_ms;

/// Each pair of a team and an image that it may use. An image that is in no pair can be deleted.
const CLAIMS: &str =
    "(SELECT team, image FROM team_images UNION ALL SELECT team, image FROM build_cache)";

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

    pub fn delete_image(&self, id: &str) -> Result<()> {
        self.execute("DELETE FROM images WHERE id = ?", [id])
    }

    /// Gives a team an image, and perhaps a name for it. The team keeps the image that had this name before.
    pub fn claim_image(&self, team: &str, id: &str, name: Option<&str>) -> Result<()> {
        self.with_database(|database| {
            let transaction = database.unchecked_transaction()?;
            transaction.execute(
                "INSERT OR IGNORE INTO team_images (team, image) VALUES (?, ?)",
                (team, id),
            )?;
            if let Some(name) = name {
                let insert =
                    "INSERT OR REPLACE INTO image_names (team, name, image) VALUES (?, ?, ?)";
                transaction.execute(insert, (team, name, id))?;
            }
            transaction.commit()
        })
    }

    /// Takes an image from a team, with all its names.
    pub fn unclaim_image(&self, team: &str, id: &str) -> Result<()> {
        self.execute(
            "DELETE FROM team_images WHERE team = ? AND image = ?",
            (team, id),
        )
    }

    /// Removes a name. The team loses the image with its last name.
    pub fn remove_image_name(&self, team: &str, name: &str, id: &str) -> Result<()> {
        let others = "SELECT 1 FROM image_names WHERE team = ? AND image = ? AND name != ?";
        if self.exists(others, (team, id, name))? {
            self.execute(
                "DELETE FROM image_names WHERE team = ? AND name = ?",
                (team, name),
            )
        } else {
            self.unclaim_image(team, id)
        }
    }

    pub fn image_by_name(&self, team: &str, name: &str) -> Result<Option<String>> {
        let select = "SELECT image FROM image_names WHERE team = ? AND name = ?";
        self.query_optional(select, (team, name), |row| row.get(0))
    }

    /// The IDs that start with `prefix`, of the images that a team may use.
    pub fn images_by_prefix(&self, team: &str, prefix: &str) -> Result<Vec<String>> {
        // Every hexadecimal digit sorts before `g`.
        let select = format!(
            "SELECT DISTINCT image FROM {CLAIMS} WHERE team = ?1 AND image >= ?2 AND image < ?2 || 'g'"
        );
        self.query_all(&select, (team, prefix), |row| row.get(0))
    }

    /// The images of one team or of all, once for each name, and without their sizes. The build cache is left out.
    pub fn list_images(&self, team: Option<&str>) -> Result<Vec<StoredImage>> {
        let select = "SELECT id, coalesce(name, ''), team, created_ms
            FROM team_images JOIN images ON id = image LEFT JOIN image_names USING (team, image)
            WHERE team = coalesce(?, team) ORDER BY team, name IS NULL, name, created_ms";
        self.query_all(select, [team], |row| {
            Ok(StoredImage {
                id: row.get(0)?,
                name: row.get(1)?,
                team: row.get(2)?,
                size_bytes: 0,
                created_ms: row.get(3)?,
            })
        })
    }

    pub fn is_image_claimed(&self, id: &str) -> Result<bool> {
        self.exists(&format!("SELECT 1 FROM {CLAIMS} WHERE image = ?"), [id])
    }

    /// The images that no team has a claim on, and that were stored by `until_ms`.
    pub fn unclaimed_images(&self, until_ms: i64) -> Result<Vec<String>> {
        let select = format!(
            "SELECT id FROM images WHERE created_ms <= ? AND id NOT IN (SELECT image FROM {CLAIMS})"
        );
        self.query_all(&select, [until_ms], |row| row.get(0))
    }

    pub fn cached_image(&self, team: &str, key: &str) -> Result<Option<String>> {
        let select = "SELECT image FROM build_cache WHERE team = ? AND key = ?";
        self.query_optional(select, (team, key), |row| row.get(0))
    }

    pub fn set_cached_image(&self, team: &str, key: &str, id: &str) -> Result<()> {
        let insert = "INSERT OR REPLACE INTO build_cache (team, key, image) VALUES (?, ?, ?)";
        self.execute(insert, (team, key, id))
    }

    /// Empties a team's build cache, and returns the IDs of the images that were in it.
    pub fn clear_build_cache(&self, team: &str) -> Result<Vec<String>> {
        let delete = "DELETE FROM build_cache WHERE team = ? RETURNING image";
        self.query_all(delete, [team], |row| row.get(0))
    }
}
