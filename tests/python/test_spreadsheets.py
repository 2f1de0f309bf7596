"""`markitdown` on spreadsheets, as three different libraries write them."""

import datetime
import io
import os
import random
import subprocess
import zipfile

import openpyxl
import pytest
import sandboxctl
import xlsxwriter
import xlwt
from test_builtin import DOCUMENTS

# A value, its number format, and what the spreadsheet shows.
CELLS = [
    (123456789012, "General", "123456789012"),
    (None, "General", ""),
    ("007", "General", "007"),
    ("1.10", "@", "1.10"),
    ("NA", "General", "NA"),
    ("a|b", "General", r"a\|b"),
    ("one\ntwo", "General", "one<br>two"),
    ("  <b> & 报告 😀 ", "General", "  <b> & 报告 😀 "),
    (-7, "General", "-7"),
    (1.1, "0.00", "1.10"),
    (501, "00000", "00501"),
    (0.125, "0.0%", "12.5%"),
    (-1234.5, '#,##0.00 "€";(#,##0.00 "€")', "(1,234.50 €)"),
    (datetime.date(2024, 2, 29), "dd.mm.yyyy", "29.02.2024"),
    (datetime.datetime.fromisoformat("2024-02-29 14:30"), "d mmm yy h:mm AM/PM", "29 Feb 24 2:30 PM"),
    (1.5, "[h]:mm", "36:00"),
    (True, "General", "TRUE"),
]


def saved(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


def by_openpyxl(cells, date_1904=False):
    book = openpyxl.Workbook()
    book.active.title = "Data"
    if date_1904:
        book.epoch = openpyxl.utils.datetime.CALENDAR_MAC_1904
    for row, (value, code, _) in enumerate(cells, 1):
        book.active.cell(row, 1, row)
        book.active.cell(row, 2, value).number_format = code
    return saved(book.save)


def by_xlsxwriter(cells, date_1904=False, **options):
    def save(file):
        with xlsxwriter.Workbook(file, {"date_1904": date_1904, **options}) as book:
            sheet = book.add_worksheet("Data")
            for row, (value, code, _) in enumerate(cells):
                sheet.write(row, 0, row + 1)
                sheet.write(row, 1, value, book.add_format({"num_format": code}))

    return saved(save)


def with_inline_strings(cells, date_1904=False):
    return by_xlsxwriter(cells, date_1904, constant_memory=True)


def by_xlwt(cells, date_1904=False):
    book = xlwt.Workbook()
    book.dates_1904 = date_1904
    sheet = book.add_sheet("Data")
    for row, (value, code, _) in enumerate(cells):
        sheet.write(row, 0, row + 1)
        sheet.write(row, 1, value, xlwt.easyxf(num_format_str=code))
    return saved(book.save)


def table(cells):
    heading, *rows = [f"| {row} | {shown} |\n" for row, (_, _, shown) in enumerate(cells, 1)]
    return f"## Data\n{heading}| --- | --- |\n{''.join(rows)}"


@pytest.fixture(scope="module")
def docker_image():
    """`create` looks for the markitdown program. No spreadsheet may reach it, so this image has one that fails."""
    name = f"sandboxd-test/spreadsheets:{os.getpid()}"
    recipe = (
        "FROM sandboxd-test/busybox:2\nRUN printf '#!/bin/sh\\nexit 1' >/bin/markitdown && chmod +x /bin/markitdown"
    )
    subprocess.run(["docker", "build", "--quiet", "--tag", name, "-"], input=recipe, text=True, check=True)
    yield name
    subprocess.run(["docker", "image", "rm", "--force", name], check=True)


@pytest.fixture(params=["local", "docker"])
def convert(home, request):
    image = request.getfixturevalue("docker_image") if request.param == "docker" else None
    (home / "config.toml").write_text(f"[profile.default]\n{DOCUMENTS}")
    with sandboxctl.connect().create(image=image) as box:

        def convert(name, data):
            box.write_file(name, data)
            return box.call("markitdown", files_url=name)

        yield convert


def test_each_cell_is_as_the_spreadsheet_shows_it_whatever_the_file_is_called(convert):
    for write in [by_openpyxl, by_xlsxwriter, with_inline_strings, by_xlwt]:
        for name, date_1904 in [("a.xlsx", False), ("a.xls", True), ("download", False)]:
            assert convert(name, write(CELLS, date_1904)).text == table(CELLS), (write.__name__, name)


def test_text_that_spans_the_records_of_an_xls_file_is_whole(convert):
    seeded = random.Random(1)
    texts = ["".join(seeded.choices(letters, k=seeded.randrange(1, 900))) for letters in ["abé", "ab报"] * 14]
    cells = [(text, "General", text) for text in texts]
    assert convert("a.xls", by_xlwt(cells)).text == table(cells)


def test_formulas_rich_text_hidden_sheets_and_far_cells(convert):
    def save(file):
        with xlsxwriter.Workbook(file) as book:
            sheet = book.add_worksheet("Sums")
            for column, result in enumerate([3, "007", "#DIV/0!"]):
                sheet.write_formula(0, column, "=X1", None, result)
            sheet.write_formula(0, 3, "=SUM(A1:A1)")
            sheet.write_rich_string(0, 4, "very", " ", book.add_format({"bold": True}), "bold")
            sheet.write(0, 5, "a\r\nb _x000D_")
            sheet.write(0, 6, 45351, book.add_format({"num_format": 14}))
            far = book.add_worksheet("Far")
            far.write("A1", "first")
            far.write("XFD1048576", "last")
            far.hide()

    text = convert("a.xlsx", saved(save)).text
    assert "| 3 | 007 | #DIV/0! | =SUM(A1:A1) | very bold | a<br>b _x000D_ | 2024-02-29 |" in text
    assert "without the result of 1 formula" in text
    assert "## Far (hidden)\n| first |" in text and "| last |" in text and len(text) < 2000
    assert "| 1 | =A1*2 |" in convert("b.xlsx", by_openpyxl([("=A1*2", "General", "")])).text
    text = convert("c.xls", by_xlwt([(xlwt.Formula("A1*2"), "General", "")])).text
    assert "| 1 | =? |" in text and "without the result of 1 formula" in text


def test_csv_is_the_same_however_it_was_saved(convert):
    rows = [["Größe", "Preis", "Nr."], ["süß | sauer", "1,50", "007"], ['"zwei\nZeilen"', "1.234,5", ""]]
    expected = "| Größe | Preis | Nr. |\n| --- | --- | --- |\n| süß \\| sauer | 1,50 | 007 |\n"
    expected += "| zwei<br>Zeilen | 1.234,5 |  |\n"
    for name, delimiter in [("a.csv", ";"), ("a.csv", "\t"), ("a.tsv", "\t")]:
        for encoding, ending in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]:
            text = "".join(delimiter.join(row) + "\n" for row in rows).replace("\n", ending)
            assert convert(name, text.encode(encoding)).text == expected, (delimiter, encoding, ending)
    for encoding, name, word in [
        ("cp1252", "windows-1252", "Größe in €"),
        ("cp1251", "windows-1251", "Наименование товара"),
        ("cp932", "Shift_JIS", "商品の名前"),
    ]:
        text = convert("a.csv", f"{word};b\r\n1,5;2\r\n".encode(encoding)).text
        assert text.startswith(f"| {word} | b |\n| --- | --- |\n| 1,5 | 2 |\n") and f"read as {name}" in text
    assert "as with iconv" in convert("a.csv", "a;b".encode("utf-32")).text


def test_a_quote_that_is_never_closed_is_named_and_swallows_no_row(convert):
    text = convert("a.csv", b'a,b\n1,"x\n2,y\n').text
    assert text.startswith('| a | b |\n| --- | --- |\n| 1 | "x |\n| 2 | y |\n')
    assert "a.csv has a quote in row 2 that is never closed" in text


@pytest.mark.parametrize("convert", ["local"], indirect=True)
def test_text_with_no_extension_is_not_taken_for_csv(convert):
    assert convert("download", b"a;b\n1,5;2,5\n3,5;4,5\n").text.startswith("a;b\n1,5;2,5\n")


def test_a_file_that_cannot_be_shown_is_an_error_that_names_the_cause(convert):
    def archive(file):
        with zipfile.ZipFile(file, "w") as zipped:
            zipped.writestr("inner.xlsx", by_openpyxl(CELLS))

    # The file is small, since all its cells share one string.
    huge = by_xlsxwriter([("x" * 30_000, "General", "")] * 1000)
    for name, data, words in [
        ("a.xlsx", by_openpyxl(CELLS)[:2000], "damaged"),
        ("a.xls", by_xlwt(CELLS)[:2000], "damaged"),
        ("a.zip", saved(archive), "unzip it"),
        ("a.xlsx", huge, "too large"),
    ]:
        result = convert(name, data)
        assert result.status == "error" and words in result.text, result.text[:200]
