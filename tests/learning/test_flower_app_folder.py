import pytest

from fedkeel.learning.flower_import import CannotImport
from fedkeel.learning.flower_import.app_folder import read_app_folder
from tests.flower_import_app import PYPROJECT, write_app

# Flower names its kind of pattern in a way that pathspec warns of, once for each pattern.
pytestmark = pytest.mark.filterwarnings("ignore:GitWildMatchPattern")


def test_a_file_from_windows_reads_alike(tmp_path):
    plain = read_app_folder(write_app(tmp_path))
    (tmp_path / "pyproject.toml").write_text(PYPROJECT, encoding="utf-8-sig", newline="\r\n")
    assert read_app_folder(tmp_path) == plain


def test_only_what_flower_ships_belongs_to_the_app(tmp_path):
    write_app(tmp_path)
    for name in ("patients.csv", "token.json", "labels.json"):
        (tmp_path / name).touch()
    (tmp_path / ".gitignore").write_text("token.json")
    assert sorted(read_app_folder(tmp_path).files) == ["drift/client.py", "drift/server.py", "labels.json"]


def test_a_pinned_flower_is_replaced_with_a_note(tmp_path):
    app = read_app_folder(write_app(tmp_path, pyproject=PYPROJECT.replace(">=1.28", "==1.28")))
    assert app.requirements == ["flwr>=1.42", "flwr-datasets", "numpy>=2"]
    assert "flwr[simulation]==1.28" in app.notes[0]


def test_a_client_from_elsewhere_is_named(tmp_path):
    app = read_app_folder(write_app(tmp_path, pyproject=PYPROJECT.replace("drift.client", "shared.client")))
    assert "shared/client.py is not among the app's files" in app.notes[0]


@pytest.mark.parametrize(
    ("good", "bad", "complaint"),
    [
        ("rounds = 3", "rounds = 0,5", "line 14"),
        ("rounds = 3", "rounds = [3]", "key rounds"),
        ("clientapp =", "client =", 'needs clientapp = "MODULE:NAME"'),
        ("drift.server:app", "drift/server.py", 'needs serverapp = "MODULE:NAME"'),
        ("supernodes = 5", 'supernodes = "5"', "num-supernodes is '5'; make it a whole number"),
        ('default = "local"', 'default = "Local"', "default federation is 'Local'"),
        ("supernodes = 5", "supernodes = 0", "at least 1"),
    ],
)
def test_a_mistake_is_named(tmp_path, good, bad, complaint):
    with pytest.raises(CannotImport, match=f"pyproject.toml: .*{complaint}"):
        read_app_folder(write_app(tmp_path, pyproject=PYPROJECT.replace(good, bad)))


def test_a_missing_or_foreign_file_is_named(tmp_path):
    with pytest.raises(CannotImport, match="name the Flower app's folder"):
        read_app_folder(tmp_path)
    (tmp_path / "pyproject.toml").write_text(PYPROJECT, encoding="utf-16")
    with pytest.raises(CannotImport, match="is not UTF-8"):
        read_app_folder(tmp_path)
