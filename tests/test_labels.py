import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from radedge.core.geometry import Box
from radedge.errors import InputError, UsageError
from radedge.readers.labels import GBCU_CLASSES, Case, read_cases, with_classes
from radedge.readers.tables import read_table


@pytest.fixture
def write(tmp_path):
    """Writes a table, and images beside it."""

    def write(text, images=("a.png",)):
        for name in images:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4)).save(tmp_path / name)
        (tmp_path / "labels.csv").write_text(text)
        return tmp_path / "labels.csv"

    return write


def labelled(*labels):
    return [Case(Path(f"{number}.png"), label, f"line {number}") for number, label in enumerate(labels)]


def test_a_table_with_other_names_for_its_columns(write, tmp_path):
    header = "File Name,Class,Patient ID,Split,x,y,width,height"
    table = write(f"{header}\nus\\a.png,benign,P1,Validation,1.4,2,3,4", ["us/a.png"])
    expected = Case(tmp_path / "us/a.png", "benign", f"{table}, line 2", "P1", "val", Box(1, 2, 4, 6))
    assert read_cases(table) == [expected]


@pytest.mark.parametrize(
    "cell",
    [
        "Vésicule 胆/a 1.png",
        ".\\Vésicule 胆\\a 1.png",
        "VÉSICULE 胆\\A 1.PNG",
        "C:\\Users\\me\\{folder}\\Vésicule 胆\\a 1.png",
        "\\\\server\\share\\{folder}\\Vésicule 胆\\a 1.png",
    ],
)
def test_a_spreadsheets_table_finds_a_file_however_its_system_spelt_it(write, tmp_path, cell):
    name = unicodedata.normalize("NFD", "Vésicule 胆/a 1.png")  # As macOS stores it.
    row = f" {cell.format(folder=tmp_path.name)} ;Benign;1,4;2;3;4"
    table = write(f"\ufeffMy scans;;\r\n\r\nPATH;Label ;X;Y;Width;Height\r\n;;\r\n{row}\r\n", [name])
    (case,), _ = with_classes(read_cases(table), GBCU_CLASSES)
    assert (case.path, case.label, case.box) == (tmp_path / name, "benign", Box(1, 2, 4, 6))


def test_a_path_that_could_mean_another_file_is_refused(write):
    with pytest.raises(UsageError, match="no such file"):
        read_cases(write("path,label\nC:\\elsewhere\\a.png,benign"))
    with pytest.raises(UsageError, match=r"could be .*Ab.png or .*aB.png"):
        read_cases(write("path,label\nab.png,benign", ["Ab.png", "aB.png"]))


def test_the_first_name_of_a_column_is_preferred(write):
    assert read_table(write("name,path\nJo,a.png"), ["path|name"])[0]["path|name"] == "a.png"
    with pytest.raises(UsageError, match="line 1 lacks label"):
        read_table(write("name,kind\nJo,x"), ["path|name", "label|class"])


@pytest.mark.parametrize("mark", [",", ", ", ";", "\t"])
def test_a_gbcu_list_has_no_header(write, tmp_path, mark):
    names = ["a.jpg", "b.jpg", "c.jpg"]
    text = "".join(f"\n{name}{mark}{number}" for number, name in enumerate(names))
    cases, classes = with_classes(read_cases(write(text, [f"imgs/{name}" for name in names])))
    assert classes == tuple(case.label for case in cases) == GBCU_CLASSES
    assert (cases[0].path, cases[0].where[-6:]) == (tmp_path / "imgs/a.jpg", "line 2")


def test_a_folder_per_split_and_class(write, tmp_path):
    write("", ["train/benign/a.png", "train/benign/a_mask.png", "valid/normal/p/b.png", ".git/x/c.png"])
    (tmp_path / "train/benign/cut.png").write_bytes((tmp_path / "train/benign/a.png").read_bytes()[:20])
    cases = read_cases(tmp_path)
    assert [(case.path.name, case.label, case.split) for case in cases] == [
        ("a.png", "benign", "train"),
        ("cut.png", "benign", "train"),
        ("b.png", "normal", "val"),
    ]
    with pytest.raises(InputError):
        cases[1].read()
    write("", ["loose.png"])
    with pytest.raises(UsageError, match="in no class's folder"):
        read_cases(tmp_path)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("", "no labelled images"),
        ("b.png,benign", "line 2: path is 'b.png'; there is no such file"),
        ("a.png,", "every image needs one"),
        ("a.png,benign,fold1", "none of train, val, test"),
        ("a.png,benign,,1,1,0,5", "a box needs a size"),
        ("a.png,benign,,1,1", "width is ''"),
    ],
)
def test_faults_name_the_cell(write, row, message):
    with pytest.raises(UsageError, match=message):
        read_cases(write(f"path,label,split,x,y,width,height\n{row}"))


def test_classes_are_ordered_by_severity_and_repeats_count_once():
    cases = labelled("Malignant", "malignant", "Cyst", "cyst", "normal", "normal")
    kept, classes = with_classes(cases * 2)
    assert (len(kept), classes) == (6, ("normal", "Cyst", "malignant"))
    assert with_classes(labelled("1"), ("1", "2"))[0][0].label == "1"  # A name, not a position.


@pytest.mark.parametrize(
    ("cases", "classes", "message"),
    [
        (labelled(*["benign"] * 10, "bengin", "bengin"), None, "misspelling of 'benign'"),
        (labelled("benign", "benign", "stone"), None, "on no other row"),
        (labelled("3"), GBCU_CLASSES, "'3' is unknown"),
        (labelled("0") + labelled("1"), GBCU_CLASSES, "another label"),
    ],
)
def test_doubtful_labels_are_refused(cases, classes, message):
    with pytest.raises(UsageError, match=message):
        with_classes(cases, classes)
