"""Files as people save them, and broken ones."""

import gzip
import json
from collections import Counter
from pathlib import Path

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import error_of

from abreast.recipes import CausalLM, Classifier, Seq2Seq
from abreast.recipes.columns import Columns
from abreast.recipes.files import json_rows
from abreast.recipes.files.sources import find_sources

ROWS = [{"text": "NA", "label": "007"}, {"text": 'Café, "€5";\nok', "label": "1.50"}, {"text": "null", "label": "no"}]
CSV = 'text,label\nNA,007\n"Café, ""€5"";\nok",1.50\nnull,no\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(name, content=None, task=Classifier, **named):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    source, _ = find_sources(name, None, [])
    return [row for _, row in Columns(task.forms, named).rows_of(source, Counter())]


FILES = {
    "clean.csv": CSV,
    "mark.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.replace("\n", "\r\n").encode("utf-16"),
    "utf16_unmarked.csv": CSV.encode("utf-16-le"),
    "windows.CSV": CSV.replace("\n", "\r\n").encode("cp1252"),
    "old_mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": 'sep=;\ntext;label\nNA;007\n"Café, ""€5"";\nok";1.50\nnull;no',
    "empty_rows.csv": "\n,\n" + CSV.replace("007\n", "007\n\n , \n") + ",\n",
    "title.csv": "Reviews, 2026,\nText\n\n" + CSV.replace("text,label", " TEXT ,Label"),
    "spaced.csv": 'label, text\n007, NA\n1.50, "Café, ""€5"";\nok"\nno, null\n',
    "more_columns.csv": ',text,label,\n0,NA,007,\n1,"Café, ""€5"";\nok",1.50\n2,null,no,,\n',
    "joined.csv": CSV.replace("null", "\ufefftext,label\nnull"),
    "excel.tsv": 'text\tlabel\nNA\t007\n"Café, ""€5"";\nok"\t1.50\nnull\tno\n',
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "clean.jsonl": LINES,
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("cp1252"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "typed.jsonl": LINES.replace('"1.50"', "1.50").replace('{"text": "null"', '{"Text": "null"') + '{"text": null}\n{}',
    "lines.json": LINES,
    "list.json": json.dumps(ROWS, indent=2),
    "list.jsonl": json.dumps(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "pandas.json": json.dumps({key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name):
    assert read(name, FILES[name]) == ROWS


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(
            ("cp1252", text)
            for text in ("café", "perché così è", "naïve", "Não, você está à mão", "It\u2019s “fine” – 25°C")
        ),
        ("cp1251", "Это очень хороший фильм"),
        ("shift_jis", "こんにちは、世界。今日は良い天気です"),
        ("gbk", "你好世界。今天天气很好"),
    ],
)
def test_other_encodings_are_found_or_named(encoding, text):
    assert read("a.txt", f"{text}\n".encode(encoding), CausalLM) == [{"text": text}]
    source, _ = find_sources("a.txt", None, [], "cp437")
    assert next(next(source.records(bool)))[1] == {"text": text.encode(encoding).decode("cp437")}


def test_quotes_in_a_scripts_tsv_and_commas_in_a_single_column_are_text():
    assert read("a.tsv", 'sentence\tlabel\n"Hi\t1\nbye"\t0\n') == [
        {"text": '"Hi', "label": "1"},
        {"text": 'bye"', "label": "0"},
    ]
    assert read("a.csv", 'Text\na, b; c\n"d, e"\n', CausalLM) == [{"text": "a, b; c"}, {"text": "d, e"}]
    assert read("a.txt", "\ufeffa, b\r\n\r\n  007\r\n", CausalLM) == [{"text": "a, b"}, {"text": "  007"}]


def test_parquet_and_data_sets_keep_their_labels_names(monkeypatch):
    names = [row["label"] for row in ROWS]
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=names)})
    data = datasets.Dataset.from_list(ROWS, features)
    data.to_parquet("a.parquet")
    datasets.DatasetDict(train=data, validation=data.select([0])).save_to_disk("saved")
    assert read("a.parquet") == read("saved") == ROWS
    # The hub is not to be reached from a test, so the name leads to the saved copy.
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *name: name == ("a/b", "c") and datasets.load_from_disk("saved")
    )
    assert [str(source) for source in find_sources("a/b:c", None, [])] == ["a/b:c (train)", "a/b:c (validation)"]
    assert read("a/b:c") == ROWS


def test_a_folder_is_read_in_order_and_its_other_splits_are_kept_out():
    Path("data/more").mkdir(parents=True)
    for name, text in {"b.txt": "2", "a.jsonl": '"1"', "more/train.txt": "3", "val.txt": "4", "test.txt": "5"}.items():
        Path("data", name).write_text(text)
    for name in "README.txt", ".hidden.txt", "picture.png":
        Path("data", name).write_text("no")
    assert [row["text"] for row in read("data", task=CausalLM)] == ["1", "2", "3"]
    _, val = find_sources("data", None, notices := [])
    assert val.paths == ("data/val.txt",)
    assert "data/README.txt, data/picture.png" in notices[0]
    assert "data/b.txt" not in find_sources("data", "data/b.txt", [])[0].paths


def test_columns_can_be_named_and_nested():
    content = json.dumps({"id": 1, "translation": {"en": "a", "de": "b"}})
    named = {"source": "translation.EN", "target": "translation.de"}
    assert read("a.jsonl", content, Seq2Seq, **named) == [{"source": "a", "target": "b"}]
    chat = json.dumps({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]})
    assert [each["role"] for each in read("a.jsonl", chat, CausalLM)[0]["messages"]] == ["user", "assistant"]


BROKEN = {
    "unquoted.csv": (CSV + "a, b,no\n", "line 6: the row has 3 cells, and the header 2"),
    "short.csv": (CSV + "a\n", "line 6: the row has no 'label'"),
    "unlabelled.csv": (CSV + "a,\n", "line 6: the row's 'label' is empty"),
    "open_quote.csv": ('text,label\na,b\n"c,d\ne,f\n', "line 3: a cell's quotes do not pair up"),
    "twice.csv": ("text,label,text\na,b,c\n", "line 1: two columns are named 'text'"),
    "headless.csv": ("a cat,1\na dog,0\n", "Name them with text_column and label_column. A table needs a header"),
    "ambiguous.csv": ("review,sentence,label\na,b,c\n", "the text could be in 'review' or in 'sentence'"),
    "mixed.csv": (CSV.encode() + "é,a\n".encode("cp1252"), "line 6: this is not UTF-8"),
    "workbook.csv": (b"PK\x03\x04abc", "an Excel workbook"),
    "endless.csv": ('text,label\n"' + "a\n" * 600_000, "line 2: the row is longer than the limit of 1,000,000"),
    "endless.jsonl": (LINES + "a" * 3_000_000, "line 4: the row is longer than the limit"),
    "endless.json": ('[\n{"text": "' + "a" * 3_000_000, "line 2: the row is longer than the limit"),
    "cut.jsonl": (LINES[:-5], "line 3: this is not valid JSON"),
    "python.jsonl": ("{'text': 'a'}", "JSON takes straight double quotes"),
    "repeated.jsonl": ('{"text": "a", "text": "b"}', "line 1: the key 'text' comes twice"),
    "nested.jsonl": (LINES + '{"text": ["a"], "label": "b"}', "line 4: 'text' must be text, and is a list"),
    "half.jsonl": ('{"text": "\\ud83d", "label": "b"}', "line 1: 'text' holds half of a character"),
    "deep.jsonl": (LINES + "[" * 100_000, "line 4: the row is nested too deeply"),
    "no_comma.json": (json.dumps(ROWS, indent=1).replace("},", "}", 1), "line 6: a comma is missing"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-2], "line 13: the file is cut short"),
    "wrong.parquet": (CSV, "as Parquet"),
    "sheet.xlsx": (CSV, "Cannot tell the format"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line_and_cause(name):
    content, words = BROKEN[name]
    message = error_of(read, name, content)
    assert name in message
    assert words in message


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text(st.characters(codec="utf-8"), max_size=90), max_size=9), st.sampled_from([None, 1]))
def test_a_json_list_reads_the_same_wherever_the_buffer_ends(texts, indent):
    rows = [{"text": text, "flag": None} for text in texts]
    Path("a.json").write_text(json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_AHEAD", 16)
        assert [row for _, row in json_rows.read_json("a.json")] == rows
