import csv
import gzip

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prunus.errors import PrunusError
from prunus.sources.columns import get_header_names
from prunus.sources.resolution import open_tables

EXPECTED_ROWS = [{"text": "good", "label": "1"}, {"text": "bad", "label": "0"}]


def read_rows(path, content=None):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    [table] = open_tables([str(path)], "text", get_header_names("text", None, ()))
    return list(table.read_rows(range(table.row_count)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Review\n\ntext,label\ngood,1\nbad,0"),
        ("a.csv", "sep=;\ntext;label;\ngood;1;\ntext;label;\nbad;0;"),
        ("a.csv", 'text, label\n"good", "1"\nbad, 0'),
        ("a[1].csv.gz", gzip.compress(b"text,label\ngood,1\nbad,0", mtime=0)),
        ("a.json", '{"text": "good", "label": "1"}\n{"text": "bad", "label": "0"}'),
    ],
)
def test_formats_give_the_same_rows(tmp_path, name, content):
    assert read_rows(tmp_path / name, content) == EXPECTED_ROWS


@pytest.mark.parametrize("column", ["text", "body"])
def test_data_row_with_a_column_name_is_not_the_header(tmp_path, column):
    rows = read_rows(tmp_path / "a.csv", f",{column},kind\n0,good,review\n1,text,comment")
    assert [row[column] for row in rows] == ["good", "text"]


def test_single_column_keeps_a_row_equal_to_its_header(tmp_path):
    assert read_rows(tmp_path / "a.csv", "text\ntext\nreview") == [
        {"text": "text"},
        {"text": "review"},
    ]


@pytest.mark.parametrize("texts", [['"good', "fair", 'bad"'], ['"good" film', "a", '"bad']])
def test_tsv_with_unbalanced_quotes_keeps_every_row(tmp_path, texts):
    rows = read_rows(tmp_path / "a.tsv", "text\tlabel\n" + "".join(f"{t}\t1\n" for t in texts))
    assert [row["text"] for row in rows] == texts


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('text,label\n"good,1\nfair,0\nbad",0', "line 2.*quotes"),
        ("review,positive\ngood,negative\nbad,positive", "Add a header"),
        ("0,good,review,1\n1,bad,review,0", "Add a header"),
        ("Source,web,\ntext,label,id\ngood,1,7\nbad,0,8", "lines 1 and 2"),
        ("text,label\ncaf\u00e9,1".encode("latin-1"), "UTF-8"),
    ],
)
def test_ambiguous_file_is_rejected(tmp_path, content, cause):
    with pytest.raises(PrunusError, match=cause):
        read_rows(tmp_path / "a.csv", content)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.text('ab ,;"\n', min_size=1).map(lambda text: f"x{text}x"), min_size=1))
def test_csv_writer_output_round_trips(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((text, 1) for text in texts)])
    assert read_rows(path) == [{"text": text, "label": "1"} for text in texts]


def test_workbook_with_several_sheets_needs_a_sheet_name(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in (["Reviews"], [], ["text", "label"], ["good", 1], ["bad", 0]):
        workbook.active.append(row)
    other = workbook.create_sheet("other")
    workbook.save(path)
    assert read_rows(path) == EXPECTED_ROWS
    other.append(["text"])
    workbook.save(path)
    with pytest.raises(PrunusError, match="@SHEET"):
        read_rows(path)
    assert read_rows(tmp_path / "a.xlsx@Sheet") == EXPECTED_ROWS
