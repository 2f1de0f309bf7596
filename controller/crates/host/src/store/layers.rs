//! The `layers` and `stacks` tables.

use sandboxd_proto::{Result, daemon::LayerReport};

use super::Store;

impl Store {
    pub fn add_layer(&self, id: &str, of_image: bool) -> Result<()> {
        self.execute(
            "INSERT INTO layers (id, of_image) VALUES (?, ?)",
            (id, of_image),
        )
    }

    pub fn delete_layer(&self, id: &str) -> Result<()> {
        self.execute("DELETE FROM layers WHERE id = ?", [id])
    }

    pub fn has_layer(&self, id: &str) -> Result<bool> {
        self.exists("SELECT 1 FROM layers WHERE id = ?", [id])
    }

    /// Whether the files of any layer belong to the users of images.
    pub fn has_image_layers(&self) -> Result<bool> {
        self.exists("SELECT 1 FROM layers WHERE of_image", [])
    }

    pub fn layer_by_digest(&self, digest: &str) -> Result<Option<String>> {
        self.query_optional("SELECT id FROM layers WHERE digest = ?", [digest], |row| {
            row.get(0)
        })
    }

    pub fn set_layer_digest(&self, id: &str, digest: Option<&str>) -> Result<()> {
        self.execute("UPDATE layers SET digest = ? WHERE id = ?", (digest, id))
    }

    /// Gives a layer a digest, which a layer that is being deleted may still have.
    pub fn move_layer_digest(&self, id: &str, digest: &str) -> Result<()> {
        self.execute("UPDATE layers SET digest = NULL WHERE digest = ?", [digest])?;
        self.set_layer_digest(id, Some(digest))
    }

    /// Records that a team has shown the archive that a layer was unpacked from.
    pub fn add_layer_supplier(&self, id: &str, team: &str) -> Result<()> {
        self.execute(
            "INSERT OR IGNORE INTO layer_suppliers (layer, team) VALUES (?, ?)",
            (id, team),
        )
    }

    pub fn is_layer_supplier(&self, id: &str, team: &str) -> Result<bool> {
        self.exists(
            "SELECT 1 FROM layer_suppliers WHERE layer = ? AND team = ?",
            (id, team),
        )
    }

    /// Whether the layer is in the stack of a sandbox or a snapshot.
    pub fn is_layer_in_use(&self, id: &str) -> Result<bool> {
        self.exists(
            "SELECT 1 FROM stacks WHERE layer = ? AND holder NOT LIKE 'image:%'",
            [id],
        )
    }

    /// `None` if the layer has not been measured.
    pub fn layer_size(&self, id: &str) -> Result<Option<LayerReport>> {
        let select = "SELECT bytes, entries FROM layers WHERE id = ? AND bytes IS NOT NULL";
        self.query_optional(select, [id], |row| {
            Ok(LayerReport {
                bytes: row.get::<_, i64>(0)? as u64,
                entries: row.get::<_, i64>(1)? as u64,
                ..Default::default()
            })
        })
    }

    pub fn set_layer_size(&self, id: &str, size: &LayerReport) -> Result<()> {
        self.execute(
            "UPDATE layers SET bytes = ?, entries = ? WHERE id = ?",
            (size.bytes as i64, size.entries as i64, id),
        )
    }

    /// The layers of a holder, from the bottom up.
    pub fn stack(&self, holder: &str) -> Result<Vec<String>> {
        let select = "SELECT layer FROM stacks WHERE holder = ? ORDER BY position";
        self.query_all(select, [holder], |row| row.get(0))
    }

    /// Replaces the layers of a holder in one transaction.
    pub fn set_stack(&self, holder: &str, layers: &[String]) -> Result<()> {
        self.with_database(|database| {
            let transaction = database.unchecked_transaction()?;
            transaction
                .prepare_cached("DELETE FROM stacks WHERE holder = ?")?
                .execute([holder])?;
            for (position, layer) in (0_u32..).zip(layers) {
                transaction
                    .prepare_cached(
                        "INSERT INTO stacks (holder, position, layer) VALUES (?, ?, ?)",
                    )?
                    .execute((holder, position, layer))?;
            }
            transaction.commit()
        })
    }

    /// Whether the layer is in the stack of any holder but `except`.
    pub fn is_layer_held(&self, id: &str, except: Option<&str>) -> Result<bool> {
        self.exists(
            "SELECT 1 FROM stacks WHERE layer = ? AND holder IS NOT ?",
            (id, except),
        )
    }

    pub fn unheld_layers(&self) -> Result<Vec<String>> {
        let select = "SELECT id FROM layers WHERE id NOT IN (SELECT layer FROM stacks)";
        self.query_all(select, [], |row| row.get(0))
    }
}
