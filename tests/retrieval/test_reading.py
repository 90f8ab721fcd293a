"""The model gets the text that a reader of the file sees, once, and with its place."""

import os

import pytest

import unspool
from tests.retrieval import files
from tests.retrieval.files import paragraph, pdf, pdf_table, picture, run, word
from unspool.retrieval.readers import parse_document, read_documents
from unspool.retrieval.reading import isolation
from unspool.retrieval.sections import sections

RAISED = '<w:vertAlign w:val="superscript"/>'
LEVELS = [("3", "decimal", "%1."), ("1", "lowerLetter", "(%2)"), ("1", "decimal", "%1.%2.%3")]
NUMBERING = "".join(f'<w:lvl w:ilvl="{at}"><w:start w:val="{start}"/><w:numFmt w:val="{kind}"/><w:lvlText w:val="{label}"/></w:lvl>' for at, (start, kind, label) in enumerate(LEVELS))  # fmt: skip
NUMBERING = f'<w:abstractNum w:abstractNumId="0">{NUMBERING}</w:abstractNum><w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
HALF = "<m:oMath><m:r><m:t>x=</m:t></m:r><m:f><m:num><m:r><m:t>1</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den></m:f></m:oMath>"
STOCK = [["Item", "In", "Out"], ["Tea", "", "5"], ["Milk", "3", ""], ["Rice", "1", "2"]]
STOCK_TEXT = "| Item | In | Out |\n| --- | --- | --- |\n| Tea |  | 5 |\n| Milk | 3 |  |\n| Rice | 1 | 2 |"
MAIL = "# Café plans\n\nFrom: Zoë <zoe@example.org>\nTo: al@example.org\nDate: Mon, 04 Mar 2024 10:00:00 +0000\n\n"


def numbered(text, level):
    return paragraph(text, properties=f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="1"/></w:numPr>')


def between_paragraphs(file):
    file.multi_cell(0, 9, "Before it.", new_x="LMARGIN")
    pdf_table(STOCK)(file)
    file.multi_cell(0, 9, "After it, a line that is long enough to run under more than one of the columns.")


def two_columns(file):
    for x, side in ((10, "left"), (110, "right")):
        for line in range(8):
            file.text(x, 20 + 5 * line, f"This is line {line} of the {side} column of text")


TEXTS = {
    "tracked.docx": (lambda: word(paragraph("Pay in ", "<w:del><w:r><w:delText>30</w:delText></w:r></w:del>", f"<w:ins>{run('45')}</w:ins>", " days")), "Pay in 45 days"),
    "margins.docx": (
        lambda: word(
            paragraph("Body", '<w:r><w:footnoteReference w:id="2"/></w:r><w:r><w:endnoteReference w:id="2"/></w:r>'),
            header=paragraph("Draft"), footer=paragraph("Secret"), footnotes=f'<w:footnote w:id="2">{paragraph("Until May")}</w:footnote>',
            endnotes=f'<w:endnote w:id="2">{paragraph("The end")}</w:endnote>',
        ),
        "Draft Body[^1][^2] Secret [^1]: Until May [^2]: The end",
    ),
    "numbered.docx": (lambda: word(numbered("Notice", 0) + numbered("By post", 1) + numbered("Abroad", 2), numbering=NUMBERING), "3. Notice - (a) By post - 3.a.1 Abroad"),
    "equation.docx": (lambda: word(paragraph(HALF)), r"$x=\frac{1}{2}$"),
    "raised.docx": (lambda: word(paragraph("10", run("1", RAISED), run("2", RAISED), " on the 1", run("st", RAISED))), "10^12 on the 1st"),
    "styled.docx": (lambda: word(paragraph("10", run("-4", '<w:rStyle w:val="Up"/>')), styles=f'<w:style w:type="character" w:styleId="Up"><w:rPr>{RAISED}</w:rPr></w:style>'), "10^-4"),
    "marks.docx": (lambda: word(paragraph(run("In", "<w:b/>"), "grid has a*b, [1], $5 or $6 in C:\\x", run(" unseen", "<w:vanish/>"))), r"Ingrid has a*b, [1], $5 or $6 in C:\x"),
    "hyphen.docx": (lambda: word(paragraph("10", "<w:r><w:noBreakHyphen/><w:t>15</w:t></w:r>")), "10-15"),
    "titled.html": (lambda: b"<table><tr><td colspan=2>Title<tr><td>A<td>B<tr><td>1<td>2</table>", "Title | A | B | | --- | --- | | 1 | 2 |"),
    "strict.docx": (lambda: word(paragraph("10", run("4", RAISED)), strict=True, header=paragraph("Draft")), "Draft 10^4"),
    "a.odt": (
        lambda: files.open_document(
            "text", '<text:p>10<text:span text:style-name="T1">4</text:span></text:p>',
            '<style:style style:name="T1" style:family="text"><style:text-properties style:text-position="super 58%"/></style:style>',
            '<style:master-page style:name="S"><style:header><text:p>Draft</text:p></style:header></style:master-page>',
        ),
        "Draft 10^4",
    ),
    "a.rtf": (lambda: rb"{\rtf1\ansi{\header Draft\par}10{\super 4} in {\deleted 30}45 days\par}", "Draft 10^4 in 45 days"),
    "a.epub": (lambda: files.book("<h1>One</h1><p>10<sup>4</sup></p>", "<h1>Two</h1><p>End</p>"), "# One 10^4 # Two End"),
    "raised.html": (lambda: b'<title>Sums</title>2<sup>n+1</sup> by <input value="Eve"><input type=hidden value=x><p hidden>No</p>', "Sums 2^(n+1) by Eve"),
    "spans.html": (lambda: b"<table><tr><th>Team<th>Name<tr><td rowspan=2>Red<td>Al<tr><td>Eve</table>", "| Team | Name | | --- | --- | | Red | Al | | | Eve |"),
    "cyrillic.html": (lambda: "<meta charset=windows-1251><p>Привет".encode("cp1251"), "Привет"),
    "thai.html": (lambda: "<meta charset=iso-8859-11><p>สวัสดี".encode("iso8859-11"), "สวัสดี"),
    "ascii.html": (lambda: "<meta charset=us-ascii><p>“Café”".encode("cp1252"), "“Café”"),
    "form.pdf": (lambda: files.pdf_form(Name="Eve", City="Oslo"), "Name: Eve City: Oslo"),
    "raised.pdf": (lambda: pdf(lambda file: file.write_html("Up to 10<sup>4</sup> of H<sub>2</sub>O")), "Up to 10^4 of H2O"),
    "ruled.pdf": (lambda: pdf(pdf_table(STOCK)), STOCK_TEXT),
    "unruled.pdf": (lambda: pdf(pdf_table(STOCK[:2], "NONE")), STOCK_TEXT.partition("\n| Milk")[0]),
    "among.pdf": (lambda: pdf(between_paragraphs), f"Before it. {STOCK_TEXT} After it, a line that is long enough to run under more than one of the columns."),
    "columns.pdf": (lambda: pdf(two_columns), " ".join(f"This is line {line} of the {side} column of text" for side in ("left", "right") for line in range(8))),
    "logo.pdf": (lambda: pdf(picture(20, "Dear Eve")), "Dear Eve"),
    "a.eml": (lambda: files.mail("<p>Zoë says <b>hi</b></p>", "html", a_pdf=pdf("Inside")), MAIL + "Zoë says hi Inside"),
}  # fmt: skip


@pytest.mark.parametrize("name", TEXTS)
def test_text_is_read_as_its_reader_sees_it(name):
    document = parse_document(TEXTS[name][0](), name)
    assert document.text.split() == TEXTS[name][1].split() and not document.warnings


ODP_PAGES = "".join(f"<draw:page><draw:frame><draw:text-box><text:p>{text}</text:p></draw:text-box></draw:frame></draw:page>" for text in ("One", "Two"))  # fmt: skip
ODS_SHEET = '<table:table table:name="Costs"><table:table-row><table:table-cell><text:p>Tea</text:p></table:table-cell></table:table-row></table:table>'
MAILBOX = b"".join(
    b"From a@example.org Mon Mar  4 10:00:00 2024\n" + files.mail(text) + b"\n" for text in ("One", "Two")
)
PLACES = {
    "a.xlsx": (lambda: files.workbook(Due=[["Title"], [], ["Part", "Day"], ["Bolt", 45355]], Empty=[], Last=[["Nut", "x"]]), {"| Part | Day |\n| --- | --- |\n| Bolt | 2024-03-04": "sheet Due", "Nut": "sheet Last"}),
    "one.xlsx": (lambda: files.workbook(Due=[["Nut", "x"]]), {"Nut": "sheet Due"}),
    "a.ods": (lambda: files.open_document("spreadsheet", ODS_SHEET), {"Tea": "sheet Costs"}),
    "a.pptx": (lambda: files.slides("One", "", '<a:r><a:t>10</a:t></a:r><a:r><a:rPr baseline="30000"/><a:t>4</a:t></a:r>'), {"One": "slide 1", "10^4": "slide 3"}),
    "a.odp": (lambda: files.open_document("presentation", ODP_PAGES), {"One": "slide 1", "Two": "slide 2"}),
    "a.epub": (lambda: files.book("<h1>First</h1><p>One</p>", "<h1>Last</h1><p>Two</p>"), {"Two": "paragraph 3, Last"}),
    "inbox": (lambda: MAILBOX, {"One": "mail 1", "Two": "mail 2"}),
    "a.md": (lambda: b"# Install\n## Linux\nOne\n```\n# no heading\n```\n## Mac\nTwo\n\nUse\n===\nThree", {"no heading": "line 2, Install > Linux", "Two": "line 7, Install > Mac", "Three": "line 10, Use"}),
    "a.py": (lambda: b"x = 1\n# A comment\ny = 2", {"y = 2": "line 1"}),
}  # fmt: skip


@pytest.mark.parametrize("name", PLACES)
def test_each_passage_has_its_place(name):
    document = parse_document(PLACES[name][0](), name)
    found = [(document.text[a:b], document.place_of(a, one.heading)) for one in sections(document, 400) for a, b in one.ranges]  # fmt: skip
    for text, place in PLACES[name][1].items():
        assert [own for passage, own in found if text in passage] == [place]


def test_scanned_pages_are_named_and_those_beside_them_are_read(tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf(picture(210, "Page 1"), picture(20, "Dear Eve"), "Hi", picture(210)))
    with pytest.warns(unspool.UnspoolWarning, match=r"a\.pdf are pictures, and were not read: 1, 4\. Run OCR"):
        assert "Dear Eve" in read_documents(tmp_path / "a.pdf")[0].text
    (warning,) = parse_document(files.mail("Hi", scan_pdf=pdf(picture(210))), "a.eml").warnings
    assert "a.eml: attachment scan.pdf" in warning and "OCR" in warning


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("a.zip", files.zipped({"a.txt": "b"}), "an archive"),
        ("a.pages", files.zipped({"Index/Document.iwa": "b"}), "Apple's own format"),
        ("a.mp3", b"ID3\4\0\0\xff", "a recording"),
        ("a.jpg", b"\xff\xd8\xff\xe0", "a picture"),
        ("program", b"\x7fELF\2\1\1\0\0\0\0", "neither text nor"),
        ("a.xlsx", files.workbook(A=[["a"]])[:200], "damaged"),
        ("a.pdf", b"", "empty"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_true_cause(name, data, said):
    with pytest.raises(unspool.InputError, match=f"^{name} .*{said}"):
        parse_document(data, name)


@pytest.mark.parametrize(("size", "limit"), [(2**30, "1,024"), (2**27 + 1, "128")])
def test_an_archive_that_unpacks_past_the_limit_is_refused_by_its_directory(size, limit):
    data = word(paragraph("Hi"))
    at = data.index(b"PK\1\2") + 24  # the first member's size
    with pytest.raises(unspool.InputError, match=f"unpacks to more than {limit} MiB"):
        parse_document(data[:at] + size.to_bytes(4, "little") + data[at + 4 :], "a.docx")


def test_a_reader_that_crashes_or_hangs_costs_only_its_file(monkeypatch, tmp_path):
    faults = "{'crash.html': lambda: os._exit(9), 'hang.html': lambda: time.sleep(99)}"
    faulty = f"import os, time; from unspool.retrieval.reading import formats as f; real = f.read; f.read = lambda *given: {faults}.get(given[2], lambda: real(*given))(); serve()"
    monkeypatch.setattr(isolation, "_PROGRAM", isolation._PROGRAM.removesuffix("serve()") + faulty)
    monkeypatch.setattr(isolation, "_idle", [])
    for name in ("crash.html", "sound.html"):
        (tmp_path / name).write_text("<p>Hi")
    with pytest.warns(unspool.UnspoolWarning, match="crash.html was not read: the reader crashed"):
        assert [(one.name, one.text) for one in read_documents(tmp_path)] == [("sound.html", "Hi")]
    (child,) = isolation._idle
    monkeypatch.setattr(isolation, "SECONDS", 0)
    with pytest.raises(unspool.InputError, match=r"hang\.html was not read: the reader did not finish"):
        parse_document(b"<p>Hi", "hang.html")
    assert child.process.poll() is not None and not isolation._idle


def test_a_folder_is_read_as_git_would_list_it(tmp_path):
    kept = ["a/README.md", "a/keep.log", "a/top.txt", "b/README.md", "b/only.txt"]
    texts = dict.fromkeys(
        [*kept, "top.txt", "x.log", "b/x.log", "build/y.txt", "a/only.txt", ".env", ".hid/x", "~$lock"], "Hi"
    )
    texts |= {".gitignore": "\ufeff/top.txt\r\nbuild/\r\n\\\r\n", "a/.gitignore": "!keep.log\nonly.txt", "../.gitignore": "*.log", "../.git/HEAD": "x"}  # fmt: skip
    (root := tmp_path / "docs").mkdir()
    for name, text in texts.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(text.encode())
    assert [one.name for one in read_documents(root)] == kept
    if os.name != "nt":
        (tmp_path / "outside.txt").write_text("Private")
        for name, target in (("out.txt", "../outside.txt"), ("up", ".."), ("loop", "."), ("env.txt", ".env")):
            (root / name).symlink_to(target)
        os.mkfifo(root / "pipe")
        with pytest.warns(unspool.UnspoolWarning, match="is a link out of the folder") as said:
            assert [one.name for one in read_documents(root)] == kept
        assert sorted(str(one.message).split()[0] for one in said) == ["out.txt", "up"]
