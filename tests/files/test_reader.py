"""The file reader: what people save gives what a clean file gives, or a message with its place."""

import csv
import io
import random

import numpy as np
import pytest

from gaussnode.batching.watch import Watch
from gaussnode.errors import Refusal
from gaussnode.files import sheet
from gaussnode.operations.file_table import FileTable
from gaussnode.settings import Limits

CLEAN = "site,t °C,flow\nSüd,19.5,1200.25\nNord,-3,\nSüd,0.125,15\n"
TABLE = {"site": ["Süd", "Nord", "Süd"], "t °C": [19.5, -3, 0.125], "flow": [1200.25, None, 15]}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def read(text, watch=None, **limits):
    route = FileTable()
    job = route.plan(text.encode() if isinstance(text, str) else text, Limits(**limits))
    columns = route.run(job, None, watch or Watch())["columns"]
    return {name: [None if cell != cell else cell for cell in cells.tolist()] for name, cells in columns.items()}


def message(text, **options):
    with pytest.raises(Refusal) as caught:
        read(text, **options)
    return str(caught.value)


SAVED = {
    "clean": CLEAN,
    "decimal commas": EUROPEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": EUROPEAN.replace(";", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "quoted decimal commas": '"' + EUROPEAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "thousands with points": EUROPEAN.replace("1200", "1.200"),
    "thousands with spaces": EUROPEAN.replace("1200", "1\u202f200"),
    "thousands with commas": CLEAN.replace("1200.25", '"1,200.25"'),
    "currency": CLEAN.replace("1200", "$1200"),
    "typographic minus": CLEAN.replace("-", "−"),
    "spaces": CLEAN.replace(",", " , "),
    "a space before a quote": CLEAN.replace(",1200.25", ', "1,200.25"'),
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,\n,\n"),
    "a separator after each row": CLEAN.replace("\n", ",\n"),
    "a separator after each row of data": CLEAN.replace("\n", ",\n").replace("flow,", "flow"),
    "a title": "Pumps, 2024\n" + CLEAN,
    "a title in a spreadsheet": "Pumps, north, 2024;;\nBy;Ann;\n;;\n" + EUROPEAN,
    "remarks": "# One, two, three\n# Four\n" + CLEAN,
    "Excel's separator line": "sep=;\n" + EUROPEAN,
    "no last line end": CLEAN.strip(),
    **{f"line end {end!r}": CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n")},
    **{f"gap {gap}": CLEAN.replace("-3,", f"-3,{gap}") for gap in ("NA", "n/a", "NaN", "null", "#N/A", "-", "?")},
    **{encoding: EUROPEAN.encode(encoding) for encoding in ("utf-8-sig", "cp1252", "utf-16")},
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it(form):
    assert read(SAVED[form]) == TABLE


@pytest.mark.parametrize("name", ["m³/h", "ÄÖÜ", "€", "±§¶", "Größe", "x\u00a0y"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_odd_letters_do_not_sway_the_encoding(name, encoding):
    assert read((f"{name};b\n" + f"{name};1\n" * 30).encode(encoding)) == {name: [name] * 30, "b": [1] * 30}


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("x\n1,5\n2\n-0,25\n", {"x": [1.5, 2, -0.25]}),
        ("Title\n\nx\n1.5\n2\n", {"x": [1.5, 2]}),
        ("x,y\n1,5\n2,25\n", {"x": [1, 2], "y": [5, 25]}),
        ("x y\n1 2.5\n3 4\n", {"x": [1, 3], "y": [2.5, 4]}),
        ('x\n1\n""\n\n \n3\n', {"x": [1, None, 3]}),
        ("By,Ann\n\nday,y\nMon,1\nTue,2\n", {"day": ["Mon", "Tue"], "y": [1, 2]}),
        ("id,tags\n1,a;b\n2,c;d\n", {"id": [1, 2], "tags": ["a;b", "c;d"]}),
        ('a,b\n1,"2,5"\n2,"3,5"\n', {"a": [1, 2], "b": [2.5, 3.5]}),
        ("a;b\n1.234;0,5\n2.000;1\n", {"a": [1234, 2000], "b": [0.5, 1]}),
        ("a;b\n1,234;2,345\n", {"a": [1.234], "b": [2.345]}),
        ('a,b\n"1,234",0.5\n', {"a": [1234], "b": [0.5]}),
        ("a\n12%\n7.1%\n", {"a": [0.12, 0.071]}),
        ("1.5,2\n3,4\n", {"column_1": [1.5, 3], "column_2": [2, 4]}),
        (",a\n0,1.5\n1,2\n", {"column_1": [0, 1], "a": [1.5, 2]}),
        ("0,1\n1.5,2\n3,4\n", {"0": [1.5, 3], "1": [2, 4]}),
        ("land,2023,2024\nPeru,1,2\n", {"land": ["Peru"], "2023": [1], "2024": [2]}),
        ("id,month\n007,01\n012,12\n", {"id": ["007", "012"], "month": [1, 12]}),
        ("id\n9007199254740993\n5\n", {"id": ["9007199254740993", "5"]}),
        ("a,b\nNone,\nNA,\nlow,\n", {"a": ["None", None, "low"], "b": [None] * 3}),
        ('a,b\n"x\n""y""",1\n5" nail,2\n', {"a": ['x\n"y"', '5" nail'], "b": [1, 2]}),
        ("sex,n\nTotal,3\nf,2\nTotal,5\n", {"sex": ["Total", "f", "Total"], "n": [3, 2, 5]}),
    ],
)
def test_what_a_file_means(text, table):
    assert read(text) == table


def test_codes_are_text_though_most_are_digits():
    tickets = [f"PC {row}" if row % 4 == 0 else str(row) for row in range(60)]
    assert read("ticket,n\n" + "".join(f"{each},1\n" for each in tickets))["ticket"] == tickets


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("Title\n\na,b\n1,2\n\n3,oops\n4,5\n", "Line 6, column 2 ('b'): 'oops' is not a number"),
        ("a,b\n1,oops\n2,3\n", "Line 2, column 2 ('b'): 'oops'"),
        ("a,b,c\n\nx,y,oops\nx,y,1\nx,y,2\n", "Line 3, column 3 ('c'): 'oops'"),
        ('a,b\n"x\ny",1\nz,#DIV/0!\nw,2\n', "Line 4, column 2 ('b'): '#DIV/0!'"),
        ('a\n1\n""\n \n2\nx\n', "Line 6, column 1 ('a'): 'x'"),
        ("a,b\nm,kg\n1,2\n3,4\n", "Line 2, column 1 ('a'): 'm'"),
        ("a\n<0.5\n<0.5\n0.7\n", "Line 2, column 1 ('a'): '<0.5'"),
        ("a\n1\ninf\n", "Line 3, column 1 ('a'): 'inf'"),
        ("a\n1\n1e999\n", "Line 3, column 1 ('a'): '1e999' is beyond"),
        ("a\n1%\n2%\n3\n", "Line 4, column 1 ('a'): '3' is among numbers with and without %"),
        ("a;b\n1.5;1\n2,5;1\n3.5;1\n", "Line 3, column 1 ('a'): '2,5' does not have the column's decimal mark"),
        ("a;b\n1.234;0.5\n2,5;0.5\n", "Line 2, column 1 ('a'): '1.234' could have"),
        ("a\tb\n1\t987\n2\t1,234\n", "Line 3, column 2 ('b'): '1,234' could have"),
        ("a;b\n1;987\n2;1.234\n", "Line 3, column 2 ('b'): '1.234' could have"),
        ("a,b\n1,2\n3\n4,5\n", "Line 3 has 1 cell, but the header on line 1 has 2. Column 2 is missing"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "Line 3 has 3 cells, but the header on line 1 has 2. Column 3 is extra"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "Line 2 has 4 cells, but the header on line 1 has 2"),
        ("a,b,c\n1,2\n3,4\n", "Line 2 has 2 cells, but the header on line 1 has 3"),
        ('a,b\n1,x\n2,"y\n3,z\n', "Line 3 opens a quote"),
        ("a,b,a\n1,2,3\n", "Line 1, column 3: 'a' is also the name of column 1"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "Line 4, column 1 ('a'): 'Total' starts a row of totals"),
        ("5,7\n3,4\n", "Line 1 has numbers where the names"),
        ("a,b\n", "no rows"),
        (" \n\n", "empty"),
        (b"PK\x03\x04abc", "Save it as CSV"),
        ("a,b\n1,2\n".encode("utf-16-le"), "Save it as CSV"),
    ],
)
def test_a_fault_is_named_with_its_place(text, says):
    assert says in message(text)


@pytest.mark.parametrize("seed", range(30))
def test_a_random_table_comes_back_exactly_from_many_blocks(seed, monkeypatch):
    monkeypatch.setattr(sheet, "BLOCK_BYTES", 1024)
    chance, rows = random.Random(seed), 300
    words = ["a,b", "c;d", 'e"f', "g\nh", "é", "i\tj", None]
    table = {"text": chance.choices(words, k=rows), "count": [chance.randrange(-5, 5000) for _ in range(rows)]}
    table["x"] = [chance.gauss(0, 1) * 10 ** chance.randrange(-20, 20) if row % 97 else None for row in range(rows)]
    separator, mark, text = chance.choice(",;\t|"), chance.choice(".,"), io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=chance.choice(["\n", "\r\n"]))
    writer.writerow(table)
    writer.writerows((*row, x and repr(x).replace(".", mark)) for *row, x in zip(*table.values(), strict=True))
    assert read(text.getvalue().encode(chance.choice(["utf-8", "cp1252", "utf-16"]))) == table


def test_any_bytes_give_a_table_or_a_refusal():
    chance, tables, codes = random.Random(0), 0, set()
    pieces = [
        *',,;\t|\n\n\n\r" .-%$()',
        "1",
        "23",
        "456",
        "0",
        "a",
        "NA",
        "é",
        "e5",
        "\x1f",
        "\u00a0",
        "\ufeff",
        "Total",
    ]
    for _ in range(1500):
        try:
            columns = read(
                chance.choice(["", "a,b\n", "a\n"]) + "".join(chance.choices(pieces, k=chance.randrange(14)))
            )
        except Refusal as refused:
            codes.add(refused.code)
        else:
            tables += 1
            assert len(set(map(len, columns.values()))) == 1
    assert tables > 100
    assert codes == {"invalid_request", "malformed_body", "shape_mismatch"}


@pytest.mark.parametrize(
    ("limit", "value"), [("max_dimension", 2), ("max_result_numbers", 8), ("max_structure_bytes", 1)]
)
def test_a_limit_is_named(limit, value):
    assert limit.upper() in message(CLEAN, **{limit: value})


@pytest.mark.parametrize("rows", ["1,2\n", " \n", "\n"])
def test_a_long_read_can_be_stopped(rows):
    calls = iter(range(3))

    def checkpoint():
        if next(calls, None) is None:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        read("a,b\n1,2\n" + rows * 5000 + "3\n", Watch(checkpoint))


def test_digits_are_read_as_python_reads_them():
    values = np.random.default_rng(0).integers(0, 2**63, 2000).view(np.float64)
    values = values[np.isfinite(values)].tolist()
    assert read("x\n" + "\n".join(map(repr, values))) == {"x": values}
