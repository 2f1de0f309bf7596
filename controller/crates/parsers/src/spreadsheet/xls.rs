//! Reads xls workbooks of Excel 5 to 2003: a stream of BIFF records in a compound file, as MS-XLS describes it.

use std::{
    collections::HashMap,
    io::{Cursor, Read},
};

use encoding_rs::{BIG5, EUC_KR, Encoding, GBK, MACINTOSH, SHIFT_JIS, WINDOWS_1252};

use super::{
    format::DateSystem,
    table::Table,
    workbook::{
        Converted,
        SpreadsheetError::{self, Damaged},
        Styles, show_boolean,
    },
};

pub(super) const SIGNATURE: &[u8] = b"\xd0\xcf\x11\xe0";

// The types of record, by their names in MS-XLS.
const FORMULA: u16 = 0x0006;
const EOF: u16 = 0x000a;
const DATE_1904: u16 = 0x0022;
const FILE_PASS: u16 = 0x002f;
const CONTINUE: u16 = 0x003c;
const CODE_PAGE: u16 = 0x0042;
const BOUND_SHEET: u16 = 0x0085;
const MUL_RK: u16 = 0x00bd;
const R_STRING: u16 = 0x00d6;
const XF: u16 = 0x00e0;
const SST: u16 = 0x00fc;
const LABEL_SST: u16 = 0x00fd;
const NUMBER: u16 = 0x0203;
const LABEL: u16 = 0x0204;
const BOOL_ERR: u16 = 0x0205;
const STRING: u16 = 0x0207;
const RK: u16 = 0x027e;
const FORMAT: u16 = 0x041e;
const BOF: u16 = 0x0809;

const BIFF5: u16 = 0x0500;
const BIFF8: u16 = 0x0600;
const WORKSHEET: u8 = 0;

type Result<T> = std::result::Result<T, SpreadsheetError>;

/// Returns `None` for a compound file that holds something else, such as an e-mail.
pub(super) fn read(bytes: &[u8]) -> Result<Option<Converted>> {
    let mut file = cfb::CompoundFile::open(Cursor::new(bytes)).map_err(|_| Damaged)?;
    if file.is_stream("EncryptedPackage") {
        return Err(SpreadsheetError::Encrypted);
    }
    let Some(name) = ["Workbook", "Book"]
        .into_iter()
        .find(|name| file.is_stream(name))
    else {
        return Ok(None);
    };
    let mut stream = Vec::new();
    file.open_stream(name)
        .and_then(|mut workbook| workbook.read_to_end(&mut stream))
        .map_err(|_| Damaged)?;

    let globals = Globals::read(&stream)?;
    let mut converted = Converted::default();
    let mut sheets = Vec::new();
    for sheet in &globals.sheets {
        sheets.push(globals.read_sheet(stream.get(sheet.offset..).ok_or(Damaged)?)?);
    }
    // A writer that cannot calculate, such as xlwt, stores the empty text as the result of every formula.
    let is_calculated = sheets.iter().any(|cells| cells.has_formula_result);
    for (
        sheet,
        SheetCells {
            mut table,
            empty_formulas,
            ..
        },
    ) in globals.sheets.iter().zip(sheets)
    {
        if !is_calculated {
            for position in empty_formulas {
                table.set(position.row, position.column, "=?".into())?;
                converted.uncalculated_formulas += 1;
            }
        }
        converted.add_sheet(&sheet.name, sheet.is_hidden, &table)?;
    }
    Ok(Some(converted))
}

struct Sheet {
    name: String,
    /// The offset of the sheet's records in the stream.
    offset: usize,
    is_hidden: bool,
}

#[derive(Default)]
struct SheetCells {
    table: Table,
    /// The formulas whose saved result is the empty text.
    empty_formulas: Vec<Position>,
    /// Some formula has any other result.
    has_formula_result: bool,
}

/// The data in the records before the first sheet.
struct Globals {
    sheets: Vec<Sheet>,
    styles: Styles,
    shared_strings: Vec<String>,
    /// The encoding of all text in a file of Excel 5 or 95. Later files use Unicode.
    code_page: Option<&'static Encoding>,
}

impl Globals {
    fn read(mut stream: &[u8]) -> Result<Self> {
        let mut sheets = Vec::new();
        let mut format_ids = Vec::new();
        let mut format_codes = HashMap::new();
        let mut shared_strings = Vec::new();
        let mut date_system = DateSystem::From1900;
        let mut first = Record::take_from(&mut stream)?;
        let mut code_page = match (first.kind, first.u16()?) {
            (BOF, BIFF8) => None,
            (BOF, BIFF5) => Some(WINDOWS_1252),
            _ => return Err(SpreadsheetError::Unsupported),
        };
        loop {
            let mut record = Record::take_from(&mut stream)?;
            match record.kind {
                EOF => break,
                FILE_PASS => return Err(SpreadsheetError::Encrypted),
                CODE_PAGE if code_page.is_some() => code_page = Some(encoding_of(record.u16()?)?),
                DATE_1904 if record.current.starts_with(&[1]) => date_system = DateSystem::From1904,
                FORMAT => {
                    let id = record.u16()?;
                    let length = if code_page.is_some() {
                        record.u8()?.into()
                    } else {
                        record.u16()?
                    };
                    format_codes.insert(id.into(), record.text(length, code_page)?);
                }
                XF => {
                    let _font = record.u16()?;
                    format_ids.push(record.u16()?.into());
                }
                BOUND_SHEET => {
                    let offset = record.u32()? as usize;
                    let [visibility, kind, length] = record.bytes()?;
                    let name = record.text(length.into(), code_page)?;
                    if kind == WORKSHEET {
                        sheets.push(Sheet {
                            name,
                            offset,
                            is_hidden: visibility & 0b11 != 0,
                        });
                    }
                }
                SST => {
                    let _references = record.u32()?;
                    let count = record.u32()? as usize;
                    // Some writers count more strings than they store.
                    while shared_strings.len() < count && !record.is_at_end() {
                        shared_strings.push(record.counted_text(None)?);
                    }
                }
                _ => {}
            }
        }
        Ok(Self {
            sheets,
            styles: Styles::new(format_ids, &format_codes, date_system),
            shared_strings,
            code_page,
        })
    }

    fn read_sheet(&self, mut stream: &[u8]) -> Result<SheetCells> {
        let mut cells = SheetCells::default();
        // A chart on the sheet has records of its own, between another BOF and EOF.
        let mut depth = 0_u32;
        // The text that a formula gave is in a later record.
        let mut awaiting_text: Option<Position> = None;
        loop {
            let mut record = Record::take_from(&mut stream)?;
            match record.kind {
                BOF => depth += 1,
                EOF if depth <= 1 => return Ok(cells),
                EOF => depth -= 1,
                _ if depth != 1 => {}
                STRING => {
                    if let Some(Position { row, column, style }) = awaiting_text.take() {
                        cells.table.set(
                            row,
                            column,
                            self.styles
                                .show_text(style, &record.counted_text(self.code_page)?),
                        )?;
                    }
                }
                MUL_RK => {
                    let row = record.u16()?.into();
                    let mut column = record.u16()?.into();
                    // Each cell takes six bytes, and the number of the last column ends the record.
                    while record.current.len() >= 6 {
                        let style = record.u16()?.into();
                        cells.table.set(
                            row,
                            column,
                            self.styles.show_number(style, decode_rk(record.u32()?)),
                        )?;
                        column += 1;
                    }
                }
                NUMBER | RK | LABEL | R_STRING | LABEL_SST | BOOL_ERR | FORMULA => {
                    let position = Position {
                        row: record.u16()?.into(),
                        column: record.u16()?.into(),
                        style: record.u16()?.into(),
                    };
                    let text = self.show_cell(&mut record, position.style)?;
                    if record.kind == FORMULA && text.as_deref() == Some("") {
                        cells.empty_formulas.push(position);
                        continue;
                    }
                    cells.has_formula_result |= record.kind == FORMULA;
                    match text {
                        Some(text) => cells.table.set(position.row, position.column, text)?,
                        None => awaiting_text = Some(position),
                    }
                }
                _ => {}
            }
        }
    }

    /// Returns `None` for a formula whose result is text.
    fn show_cell(&self, record: &mut Record<'_>, style: usize) -> Result<Option<String>> {
        Ok(Some(match record.kind {
            NUMBER => self
                .styles
                .show_number(style, f64::from_le_bytes(record.bytes()?)),
            RK => self.styles.show_number(style, decode_rk(record.u32()?)),
            LABEL_SST => self.styles.show_text(
                style,
                self.shared_strings
                    .get(record.u32()? as usize)
                    .ok_or(Damaged)?,
            ),
            BOOL_ERR => match record.bytes()? {
                [value, 0] => show_boolean(value != 0),
                [code, _] => show_error(code),
            },
            FORMULA => match record.bytes::<8>()? {
                [0, .., 0xff, 0xff] => return Ok(None),
                [1, _, value, .., 0xff, 0xff] => show_boolean(value != 0),
                [2, _, code, .., 0xff, 0xff] => show_error(code),
                [.., 0xff, 0xff] => String::new(),
                number => self.styles.show_number(style, f64::from_le_bytes(number)),
            },
            _ => self
                .styles
                .show_text(style, &record.counted_text(self.code_page)?),
        }))
    }
}

struct Position {
    row: u32,
    column: u32,
    style: usize,
}

/// An RK number has two flags, and then 30 bits that are an integer or the top of a float.
fn decode_rk(bits: u32) -> f64 {
    let is_in_hundredths = bits & 0b01 != 0;
    let is_integer = bits & 0b10 != 0;
    let value = if is_integer {
        f64::from(bits.cast_signed() >> 2)
    } else {
        f64::from_bits(u64::from(bits & !0b11) << 32)
    };
    if is_in_hundredths {
        value / 100.0
    } else {
        value
    }
}

fn show_error(code: u8) -> String {
    let name = match code {
        0x00 => "#NULL!",
        0x07 => "#DIV/0!",
        0x0f => "#VALUE!",
        0x17 => "#REF!",
        0x1d => "#NAME?",
        0x24 => "#NUM!",
        _ => "#N/A",
    };
    name.into()
}

fn encoding_of(code_page: u16) -> Result<&'static Encoding> {
    match code_page {
        367 | 32769 => Ok(WINDOWS_1252),
        932 => Ok(SHIFT_JIS),
        936 => Ok(GBK),
        949 => Ok(EUC_KR),
        950 => Ok(BIG5),
        10000 | 32768 => Ok(MACINTOSH),
        other => Encoding::for_label(format!("windows-{other}").as_bytes())
            .ok_or(SpreadsheetError::Unsupported),
    }
}

/// A cursor over one record and the CONTINUE records that carry its overflow.
struct Record<'a> {
    kind: u16,
    /// The unread part of the current fragment.
    current: &'a [u8],
    continuations: std::vec::IntoIter<&'a [u8]>,
}

impl<'a> Record<'a> {
    fn take_from(stream: &mut &'a [u8]) -> Result<Self> {
        let (kind, current) = take_fragment(stream)?;
        let mut continuations = Vec::new();
        while stream.starts_with(&CONTINUE.to_le_bytes()) {
            continuations.push(take_fragment(stream)?.1);
        }
        Ok(Self {
            kind,
            current,
            continuations: continuations.into_iter(),
        })
    }

    fn is_at_end(&self) -> bool {
        self.current.is_empty() && self.continuations.as_slice().is_empty()
    }

    fn u8(&mut self) -> Result<u8> {
        while self.current.is_empty() {
            self.current = self.continuations.next().ok_or(Damaged)?;
        }
        self.current.split_off_first().copied().ok_or(Damaged)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        for byte in &mut bytes {
            *byte = self.u8()?;
        }
        Ok(bytes)
    }

    fn u16(&mut self) -> Result<u16> {
        self.bytes().map(u16::from_le_bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    /// Reads text that starts with its length in two bytes.
    fn counted_text(&mut self, code_page: Option<&'static Encoding>) -> Result<String> {
        let length = self.u16()?;
        self.text(length, code_page)
    }

    fn text(&mut self, length: u16, code_page: Option<&'static Encoding>) -> Result<String> {
        const IS_WIDE: u8 = 0b0001;
        const HAS_PHONETICS: u8 = 0b0100;
        const HAS_FONT_RUNS: u8 = 0b1000;

        if let Some(encoding) = code_page {
            let bytes = (0..length).map(|_| self.u8()).collect::<Result<Vec<_>>>()?;
            return Ok(encoding.decode_without_bom_handling(&bytes).0.into_owned());
        }
        if length == 0 && self.is_at_end() {
            return Ok(String::new());
        }
        let mut flags = self.u8()?;
        let font_run_bytes = if flags & HAS_FONT_RUNS != 0 {
            4 * u64::from(self.u16()?)
        } else {
            0
        };
        let phonetic_bytes = if flags & HAS_PHONETICS != 0 {
            self.u32()?.into()
        } else {
            0
        };
        let mut units = Vec::new();
        for _ in 0..length {
            // If the characters continue in the next fragment, that fragment starts by giving their width again.
            if self.current.is_empty() {
                flags = self.u8()?;
            }
            units.push(if flags & IS_WIDE != 0 {
                self.u16()?
            } else {
                self.u8()?.into()
            });
        }
        for _ in 0..font_run_bytes + phonetic_bytes {
            self.u8()?;
        }
        Ok(String::from_utf16_lossy(&units))
    }
}

/// Splits off one record as it is stored, and returns its type and its data.
fn take_fragment<'a>(stream: &mut &'a [u8]) -> Result<(u16, &'a [u8])> {
    let Some(&[kind_low, kind_high, length_low, length_high]) = stream.split_off(..4) else {
        return Err(Damaged);
    };
    let length = usize::from(u16::from_le_bytes([length_low, length_high]));
    Ok((
        u16::from_le_bytes([kind_low, kind_high]),
        stream.split_off(..length).ok_or(Damaged)?,
    ))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn records(records: &[(u16, &[u8])]) -> Vec<u8> {
        let stored = |(kind, data): &(u16, &[u8])| {
            [
                &kind.to_le_bytes(),
                &(data.len() as u16).to_le_bytes(),
                *data,
            ]
            .concat()
        };
        records.iter().flat_map(stored).collect()
    }

    /// A workbook of Excel 95 with one sheet, named `S`.
    fn excel_95(globals: &[(u16, &[u8])], cells: &[(u16, &[u8])]) -> Vec<u8> {
        let start = records(&[(BOF, &BIFF5.to_le_bytes())]);
        let end = records(&[(EOF, &[])]);
        let globals = records(globals);
        let listing =
            |offset: u8| records(&[(BOUND_SHEET, &[offset, 0, 0, 0, 0, WORKSHEET, 1, b'S'])]);
        let offset = start.len() + globals.len() + listing(0).len() + end.len();
        let stream = [
            start.clone(),
            globals,
            listing(offset as u8),
            end.clone(),
            start,
            records(cells),
            end,
        ]
        .concat();
        let mut file = cfb::CompoundFile::create(Cursor::new(Vec::new())).unwrap();
        file.create_stream("Book")
            .unwrap()
            .write_all(&stream)
            .unwrap();
        file.into_inner().into_inner()
    }

    #[test]
    fn a_file_of_excel_95_is_read_in_its_code_page_without_the_cells_of_its_chart() {
        let file = excel_95(
            &[
                (CODE_PAGE, &1251_u16.to_le_bytes()),
                (FORMAT, b"\xa4\0\x040.0%"),
                (XF, b"\0\0\xa4\0"),
            ],
            &[
                (LABEL, b"\0\0\0\0\0\0\x02\0\xe4\xe0"),
                (RK, &[0, 0, 1, 0, 0, 0, (25 << 2) | 0b11, 0, 0, 0]),
                (FORMULA, b"\0\0\x02\0\0\0\0\0\0\0\0\0\xff\xff"),
                (STRING, b"\x03\x00007"),
                (FORMULA, b"\0\0\x03\0\0\0\x02\0\x07\0\0\0\xff\xff"),
                (BOF, &[]),
                (LABEL, b"\0\0\0\0\0\0\x01\0x"),
                (EOF, &[]),
            ],
        );
        assert!(
            read(&file)
                .unwrap()
                .unwrap()
                .markdown
                .starts_with("## S\n| да | 25.0% | 007 | #DIV/0! |\n")
        );
    }

    #[test]
    fn a_password_and_a_record_that_ends_early_are_errors() {
        assert_eq!(
            read(&excel_95(&[(FILE_PASS, &[])], &[])).err(),
            Some(SpreadsheetError::Encrypted)
        );
        assert_eq!(
            read(&excel_95(&[], &[(NUMBER, &[0; 9])])).err(),
            Some(Damaged)
        );
    }
}
