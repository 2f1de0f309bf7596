//! Reads xlsx workbooks: a ZIP archive of XML parts, as ECMA-376 describes it.

use std::{
    collections::HashMap,
    io::{Cursor, Read},
};

use encoding_rs::UTF_8;
use serde::{Deserialize, de::DeserializeOwned};
use zip::ZipArchive;

use super::{
    format::DateSystem,
    table::Table,
    workbook::{
        Converted,
        SpreadsheetError::{self, Damaged},
        Styles, show_boolean,
    },
};

pub(super) const SIGNATURE: &[u8] = b"PK\x03\x04";
/// The maximum size of one part, unpacked.
const MAX_PART: u64 = 512 << 20;

/// Returns `None` for an archive that holds no spreadsheet.
pub(super) fn read(bytes: &[u8]) -> Result<Option<Converted>, SpreadsheetError> {
    let mut package = Package(ZipArchive::new(Cursor::new(bytes)).map_err(|_| Damaged)?);
    let Some(workbook_path) = package.workbook_path()? else {
        return Ok(None);
    };
    let workbook: Workbook = package.parse(&workbook_path)?;
    let relationships = package.relationships(&workbook_path)?;
    let path_of = |kind| {
        relationships
            .iter()
            .find(|part| part.is(kind))
            .map(|part| part.target.as_str())
    };

    let style_sheet: StyleSheet = path_of("styles")
        .map(|path| package.parse(path))
        .transpose()?
        .unwrap_or_default();
    let strings: SharedStrings = path_of("sharedStrings")
        .map(|path| package.parse(path))
        .transpose()?
        .unwrap_or_default();
    let cells = CellReader {
        styles: style_sheet.into_styles(workbook.date_system()),
        shared_strings: strings.items.iter().map(RichText::plain).collect(),
        recalculates_on_load: workbook
            .calculation
            .is_some_and(|calculation| calculation.on_load),
    };

    let mut converted = Converted::default();
    for sheet in &workbook.sheets.items {
        let part = relationships
            .iter()
            .find(|part| part.id == sheet.relationship)
            .ok_or(Damaged)?;
        // A chart can be a sheet too, and has no cells.
        if !part.is("worksheet") {
            continue;
        }
        let table = cells.read_sheet(
            &package.parse(&part.target)?,
            &mut converted.uncalculated_formulas,
        )?;
        let is_hidden = sheet
            .state
            .as_deref()
            .is_some_and(|state| state != "visible");
        converted.add_sheet(&sheet.name, is_hidden, &table)?;
    }
    Ok(Some(converted))
}

struct Package<'a>(ZipArchive<Cursor<&'a [u8]>>);

impl Package<'_> {
    fn workbook_path(&mut self) -> Result<Option<String>, SpreadsheetError> {
        let relationships = self.relationships("")?;
        let Some(main) = relationships
            .into_iter()
            .find(|part| part.is("officeDocument"))
        else {
            let is_spreadsheet = |name: &str| {
                [".xlsx", ".xlsm", ".xls", ".csv"]
                    .iter()
                    .any(|end| name.ends_with(end))
            };
            let has_spreadsheets = self.names().any(|name| is_spreadsheet(&name));
            return if has_spreadsheets {
                Err(SpreadsheetError::InArchive)
            } else {
                Ok(None)
            };
        };
        if main.target.ends_with(".bin") {
            return Err(SpreadsheetError::Unsupported);
        }
        let has_sheets = self
            .relationships(&main.target)?
            .iter()
            .any(|part| part.is("worksheet"));
        Ok(has_sheets.then_some(main.target))
    }

    /// The parts that the part at `path` refers to, each with its path from the archive's top.
    fn relationships(&mut self, path: &str) -> Result<Vec<Relationship>, SpreadsheetError> {
        let (directory, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        let listing = format!("{directory}_rels/{name}.rels");
        if self.index_of(&listing).is_none() {
            return Ok(Vec::new());
        }
        let mut relationships = self.parse::<Relationships>(&listing)?.items;
        for part in &mut relationships {
            part.target = resolve_path(directory, &part.target);
        }
        Ok(relationships)
    }

    /// Returns the parts' names in lower case, because names ignore case. Some writers put backslashes in them.
    fn names(&self) -> impl Iterator<Item = String> {
        self.0
            .file_names()
            .map(|name| name.unwrap_or_default().to_lowercase().replace('\\', "/"))
    }

    fn index_of(&self, path: &str) -> Option<usize> {
        let path = path.to_lowercase();
        self.names().position(|name| name == path)
    }

    fn parse<T: DeserializeOwned>(&mut self, path: &str) -> Result<T, SpreadsheetError> {
        let index = self.index_of(path).ok_or(Damaged)?;
        let part = self.0.by_index(index).map_err(|_| Damaged)?;
        let mut bytes = Vec::new();
        part.take(MAX_PART)
            .read_to_end(&mut bytes)
            .map_err(|_| Damaged)?;
        if bytes.len() as u64 == MAX_PART {
            return Err(SpreadsheetError::TooLarge);
        }
        quick_xml::de::from_str(&UTF_8.decode(&bytes).0).map_err(|_| Damaged)
    }
}

fn resolve_path(directory: &str, target: &str) -> String {
    let start = if target.starts_with('/') {
        ""
    } else {
        directory
    };
    let mut segments = Vec::new();
    for segment in start.split('/').chain(target.split(['/', '\\'])) {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop()),
            name => segments.push(name),
        }
    }
    segments.join("/")
}

struct CellReader {
    styles: Styles,
    shared_strings: Vec<String>,
    /// Libraries that cannot calculate set this, and some store 0 as the result of every formula.
    recalculates_on_load: bool,
}

impl CellReader {
    fn read_sheet(
        &self,
        sheet: &Worksheet,
        uncalculated_formulas: &mut u64,
    ) -> Result<Table, SpreadsheetError> {
        let mut table = Table::default();
        // Both count from 1. A row or a cell that names no position follows the one before it.
        let mut row_number = 0_u32;
        for row in &sheet.data.rows {
            row_number = row.number.unwrap_or(row_number.saturating_add(1));
            let mut column = 0_u32;
            for cell in &row.cells {
                column = cell
                    .reference
                    .as_deref()
                    .and_then(column_number)
                    .unwrap_or(column.saturating_add(1));
                let text = match &cell.formula {
                    Some(formula) if self.lacks_result(cell) => {
                        *uncalculated_formulas += 1;
                        format!("={}", formula.text)
                    }
                    _ => self.show(cell)?,
                };
                table.set(row_number, column, text)?;
            }
        }
        Ok(table)
    }

    fn lacks_result(&self, cell: &Cell) -> bool {
        match cell.value.as_deref() {
            None => cell.inline_text.is_none(),
            Some("") => cell.kind.as_deref() != Some("str"),
            Some("0") => {
                self.recalculates_on_load && matches!(cell.kind.as_deref(), None | Some("n"))
            }
            Some(_) => false,
        }
    }

    fn show(&self, cell: &Cell) -> Result<String, SpreadsheetError> {
        if let Some(text) = &cell.inline_text {
            return Ok(self.styles.show_text(cell.style, &text.plain()));
        }
        let value = cell.value.as_deref().unwrap_or_default();
        if value.is_empty() {
            return Ok(String::new());
        }
        let number = match cell.kind.as_deref() {
            Some("s") => {
                let index: usize = value.trim().parse().map_err(|_| Damaged)?;
                return Ok(self
                    .styles
                    .show_text(cell.style, self.shared_strings.get(index).ok_or(Damaged)?));
            }
            Some("str" | "inlineStr") => {
                return Ok(self.styles.show_text(cell.style, &unescape(value)));
            }
            Some("b") => return Ok(show_boolean(matches!(value.trim(), "1" | "true"))),
            Some("e") => None,
            Some("d") => self.styles.date_system().serial_of(value),
            _ => value.trim().parse().ok(),
        };
        Ok(number.map_or_else(
            || value.into(),
            |number| self.styles.show_number(cell.style, number),
        ))
    }
}

/// Gives 28 for `AB7`.
fn column_number(reference: &str) -> Option<u32> {
    let mut number = 0_u32;
    for letter in reference.bytes().take_while(u8::is_ascii_alphabetic) {
        number = number
            .checked_mul(26)?
            .checked_add(u32::from(letter.to_ascii_uppercase() - b'A') + 1)?;
    }
    (number > 0).then_some(number)
}

/// Decodes escapes such as `_x000D_`, which stand for UTF-16 code units that XML cannot hold.
fn unescape(text: &str) -> String {
    let mut units = Vec::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("_x") {
        units.extend(before.encode_utf16());
        let escape = after.split_at_checked(4).and_then(|(digits, tail)| {
            let bytes = hex::decode(digits).ok()?.try_into().ok()?;
            Some((u16::from_be_bytes(bytes), tail.strip_prefix('_')?))
        });
        match escape {
            Some((unit, tail)) => {
                units.push(unit);
                rest = tail;
            }
            None => {
                units.extend("_x".encode_utf16());
                rest = after;
            }
        }
    }
    String::from_utf16_lossy(&units) + rest
}

#[derive(Deserialize)]
struct Relationships {
    #[serde(rename = "Relationship", default)]
    items: Vec<Relationship>,
}

#[derive(Deserialize)]
struct Relationship {
    #[serde(rename = "@Id")]
    id: String,
    #[serde(rename = "@Type")]
    type_url: String,
    #[serde(rename = "@Target")]
    target: String,
}

impl Relationship {
    /// Compares only the end of the type's URL, because strict and transitional files differ in the rest.
    fn is(&self, kind: &str) -> bool {
        self.type_url.rsplit('/').next() == Some(kind)
    }
}

#[derive(Deserialize)]
struct Workbook {
    #[serde(rename = "workbookPr")]
    properties: Option<WorkbookProperties>,
    #[serde(rename = "calcPr")]
    calculation: Option<Calculation>,
    sheets: Sheets,
}

impl Workbook {
    fn date_system(&self) -> DateSystem {
        match self.properties {
            Some(WorkbookProperties { date1904: true }) => DateSystem::From1904,
            _ => DateSystem::From1900,
        }
    }
}

#[derive(Deserialize)]
struct WorkbookProperties {
    #[serde(rename = "@date1904", default)]
    date1904: bool,
}

#[derive(Deserialize)]
struct Calculation {
    #[serde(rename = "@fullCalcOnLoad", default)]
    on_load: bool,
}

#[derive(Deserialize)]
struct Sheets {
    #[serde(rename = "sheet", default)]
    items: Vec<Sheet>,
}

#[derive(Deserialize)]
struct Sheet {
    #[serde(rename = "@name")]
    name: String,
    #[serde(rename = "@state")]
    state: Option<String>,
    #[serde(rename = "@id", alias = "@r:id")]
    relationship: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StyleSheet {
    #[serde(rename = "numFmts")]
    custom_formats: FormatList,
    #[serde(rename = "cellXfs")]
    cell_styles: FormatList,
}

impl StyleSheet {
    fn into_styles(self, date_system: DateSystem) -> Styles {
        let codes: HashMap<_, _> = self
            .custom_formats
            .items
            .into_iter()
            .map(|item| (item.id, item.code))
            .collect();
        Styles::new(
            self.cell_styles
                .items
                .iter()
                .map(|style| style.id)
                .collect(),
            &codes,
            date_system,
        )
    }
}

#[derive(Default, Deserialize)]
struct FormatList {
    #[serde(rename = "numFmt", alias = "xf", default)]
    items: Vec<FormatEntry>,
}

/// The definition of a number format, or a style's reference to one.
#[derive(Deserialize)]
struct FormatEntry {
    #[serde(rename = "@numFmtId", default)]
    id: u32,
    #[serde(rename = "@formatCode", default)]
    code: String,
}

#[derive(Default, Deserialize)]
struct SharedStrings {
    #[serde(rename = "si", default)]
    items: Vec<RichText>,
}

/// Plain text, or runs with a font each. Phonetic guides are other elements, and so are left out.
#[derive(Deserialize)]
struct RichText {
    #[serde(rename = "t", default)]
    text: String,
    #[serde(rename = "r", default)]
    runs: Vec<RichText>,
}

impl RichText {
    fn plain(&self) -> String {
        let mut text = unescape(&self.text);
        text.extend(self.runs.iter().map(Self::plain));
        text
    }
}

#[derive(Deserialize)]
struct Worksheet {
    #[serde(rename = "sheetData", default)]
    data: SheetData,
}

#[derive(Default, Deserialize)]
struct SheetData {
    #[serde(rename = "row", default)]
    rows: Vec<Row>,
}

#[derive(Deserialize)]
struct Row {
    #[serde(rename = "@r")]
    number: Option<u32>,
    #[serde(rename = "c", default)]
    cells: Vec<Cell>,
}

#[derive(Deserialize)]
struct Cell {
    #[serde(rename = "@r")]
    reference: Option<String>,
    #[serde(rename = "@t")]
    kind: Option<String>,
    #[serde(rename = "@s", default)]
    style: usize,
    #[serde(rename = "f")]
    formula: Option<Formula>,
    #[serde(rename = "v")]
    value: Option<String>,
    #[serde(rename = "is")]
    inline_text: Option<RichText>,
}

#[derive(Deserialize)]
struct Formula {
    #[serde(rename = "$text", default)]
    text: String,
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

    use super::*;

    /// Indented, with namespace prefixes and without positions, as some libraries write it.
    const SHEET: &str = r#"<?xml version="1.0"?>
        <x:worksheet xmlns:x="urn:example">
          <x:sheetData>
            <x:row>
              <x:c t="s"> <x:v>0</x:v> </x:c>
              <x:c s="1"/>
              <x:c s="1" t="d"><x:v>2024-02-29T00:00:00</x:v></x:c>
              <x:c t="str"><x:f>""</x:f><x:v/></x:c>
              <x:c><x:f t="shared" si="0"/><x:v>1.5E-3</x:v></x:c>
            </x:row>
          </x:sheetData>
        </x:worksheet>"#;

    fn workbook(sheet: &[u8]) -> Vec<u8> {
        let relationships = |parts: &[(&str, &str)]| {
            let entry = |(kind, path): &(&str, &str)| {
                format!("<Relationship Id='{kind}' Type='a/{kind}' Target='{path}'/>")
            };
            format!(
                "<Relationships>{}</Relationships>",
                parts.iter().map(entry).collect::<String>()
            )
        };
        let top = relationships(&[("officeDocument", "/xl/book.xml")]);
        let inner = relationships(&[
            ("worksheet", "../Sheet.xml"),
            ("styles", "a.xml"),
            ("sharedStrings", "b.xml"),
        ]);
        let parts: [(&str, &[u8]); 6] = [
            ("_rels/.rels", top.as_bytes()),
            ("xl/_rels/book.xml.rels", inner.as_bytes()),
            ("xl\\book.xml", b"<workbook><sheets><sheet name='A &amp; B' rel:id='worksheet'/></sheets></workbook>"),
            ("xl/a.xml", b"<styleSheet><cellXfs><xf/><xf numFmtId='14'><alignment/></xf></cellXfs></styleSheet>"),
            ("xl/b.xml", "\u{feff}<sst><si><t>東京</t><rPh><t>トウキョウ</t></rPh></si><si><t/></si></sst>".as_bytes()),
            ("sheet.xml", sheet),
        ];
        let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
        for (name, content) in parts {
            archive
                .start_file(
                    name,
                    SimpleFileOptions::default().compression_method(CompressionMethod::Stored),
                )
                .unwrap();
            archive.write_all(content).unwrap();
        }
        archive.finish().unwrap().into_inner()
    }

    #[test]
    fn a_workbook_in_an_unusual_but_valid_layout_is_read() {
        let markdown = read(&workbook(SHEET.as_bytes())).unwrap().unwrap().markdown;
        assert!(
            markdown.starts_with("## A & B\n| 東京 |  | 2024-02-29 |  | 0.0015 |\n"),
            "{markdown}"
        );
    }

    #[test]
    fn no_damage_to_a_sheet_panics() {
        sandboxd_fuzz::run(&[SHEET], |sheet| read(&workbook(sheet)).is_ok());
    }
}
