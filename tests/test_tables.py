import csv
import io
import random
from contextlib import suppress

import pytest

from radedge.errors import UsageError
from radedge.readers import tables
from radedge.readers.tables import as_text, read_table


@pytest.fixture
def read(tmp_path):
    def run(content, columns=("StudyUID", "Score"), optional=()):
        path = tmp_path / "my täble.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, columns, optional)

    return run


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("StudyUID,Score\nS1,0.5", 2),
        ("\ufeffStudyUID,Score\r\nS1,0.5\r\n", 2),
        ("StudyUID,Score\rS1,0.5\r", 2),
        ("sep=;\nStudyUID;Score\nS1;0,5\n", 3),
        ("StudyUID;Score\nS1;0.500\n", 2),
        ("score\tNote\t study uid \n0,5\t\tS1\n", 2),
        ('"Best" scores, 2025; draft\n\nSTUDY_UID, Score,,\n,,,\n  \n "S1", "0,5",,\n\n', 6),
        ('"Two\nlines",\nStudyUID,Score,Note\nS1,5e-1,"a\nb"\n', 4),
        ("StudyUID,Score,Note\nS1,.5\nStudyUID,Score,Note\n", 2),
        ("StudyUID,Score\nS1,0.5,,\n", 2),
    ],
)
def test_tables_as_they_are_saved(read, content, line):
    (row,) = read(content, optional=["View"])
    assert (row["StudyUID"], row.number("Score"), row["View"], row.line) == ("S1", 0.5, "", line)


def test_a_header_alone_has_no_rows(read):
    assert read("StudyUID,Score\n") == []


def test_one_column_among_others_finds_its_delimiter(read):
    assert read("Path;Size\nC:\\a, b\\1.dcm;1,5\n", ["path"])[0]["path"] == "C:\\a, b\\1.dcm"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no row at its top has StudyUID, Score"),
        ("Title\nStudyUID,Confidence\n", "line 2 lacks Score"),
        ("StudyUID,Score,score \n", "two columns are named Score"),
        ("StudyUID,Score\nS1,0,5\n", "line 2: it has 3 cells and the header has 2"),
        ("StudyUID,Score\nS1,1\nS2", "line 3: it has 1 cells"),
        ('StudyUID,Score\nS1,1\n"S2,1\nS3,1\n', "line 3: it is not valid CSV"),
        ("StudyUID,Score\nS1,1".encode("utf-16"), "not UTF-8"),
        ("StudyUID,Score\nSé,1".encode("cp1252"), "not UTF-8"),
        ('StudyUID,Score\nS1,"1,234"', "line 2: Score is '1,234'; .* thousands"),
        ("StudyUID;Score\nS1;0,5\nS2;1.234", "line 3: Score is '1.234'; .* thousands"),
        *[
            (f"StudyUID;Score\n\nS1;{cell}", f"line 3: Score is '{cell}'; it is not a finite number")
            for cell in ("", "nan", "-inf", "1e999", "1_0", "1.234,5", "50%")
        ],
    ],
)
def test_errors_name_the_file_and_the_cause(read, content, message):
    with pytest.raises(UsageError, match=f"my täble.csv.*{message}"):
        [row.number("Score") for row in read(content)]


def test_missing_and_oversized_files(read, tmp_path, monkeypatch):
    for path in (tmp_path, tmp_path / "absent.csv"):
        with pytest.raises(UsageError, match="Give the path of a CSV file"):
            read_table(path, ["a"])
    monkeypatch.setattr(tables, "MAX_BYTES", 2**20)
    with pytest.raises(UsageError, match="at most 1 MiB"):
        read("StudyUID,Score\n" + "S1,1\n" * 2**18)


def test_only_formulas_are_escaped():
    assert [as_text(cell) for cell in ("=1+1", "-x", "\t@x", "'+x")] == ["'=1+1", "'-x", "'\t@x", "''+x"]
    assert all(as_text(cell) == cell for cell in ("DBT-S1", "'t Hooft", "a=b", ""))


def test_any_text_and_number_come_back(read):
    rng = random.Random(0)
    for _ in range(200):
        delimiter = rng.choice(",;\t")
        texts = ["".join(rng.choices("=+-@'' \t\n\r,;\"\\aé乳", k=rng.randrange(6))) for _ in range(8)]
        numbers = [rng.uniform(-1, 1) * 10 ** rng.randrange(-8, 8) for _ in texts]
        out = io.StringIO()
        writer = csv.writer(out, delimiter=delimiter, quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
        writer.writerows([["A title"], []][: rng.randrange(3)])
        writer.writerow(["study uid", "Other", "SCORE"])
        for text, number in zip(texts, numbers, strict=True):
            assert not as_text(text).lstrip().startswith(tuple("=+-@"))
            writer.writerow([as_text(text), "x", repr(number).replace(".", "," if delimiter == ";" else ".")])
        rows = read(rng.choice(["", "\ufeff"]) + out.getvalue())
        assert [row["StudyUID"] for row in rows] == [text.strip() for text in texts]
        assert [row.number("Score") for row in rows] == numbers


def test_damage_gives_rows_or_a_named_error(read):
    rng = random.Random(1)
    for _ in range(500):
        data = bytearray(b'Title\nStudyUID,Score\n"S,1",0.5\nS2,0.25\nS3,1\n')
        for _ in range(rng.randrange(4)):
            data[rng.randrange(len(data))] = rng.choice(b'\0\xff",;\t\r\n9')
        with suppress(UsageError):
            assert all(
                row.number("Score") >= 0 and row.line > 1 for row in read(data[: rng.randrange(20, 50)])
            )


@pytest.mark.parametrize("missing", ["NA", "#N/A", "NaN"])
def test_words_for_a_missing_value_are_empty_cells(tmp_path, missing):
    (path := tmp_path / "from-r.csv").write_text(f'"","path","x"\n"1","NAP.png",{missing}\n')
    (row,) = read_table(path, ["path"], ["x"])
    assert (row["path"], row["x"]) == ("NAP.png", "")
