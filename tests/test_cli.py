import json
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn

from qpasses.cli import main
from qpasses.tables import builtin_names
from tests.diagnostics.partitioners import quantized


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, inputs = tmp_path_factory.mktemp("cli"), (torch.randn(1, 2, 4, 4),)
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh(), nn.Conv2d(2, 2, 1))
    for table in ("ethos-u55", "xnnpack"):
        torch.export.save(quantized(model, inputs, table), folder / f"{table}.pt2")
    whole = (folder / "xnnpack.pt2").read_bytes()
    (folder / "cut.pt2").write_bytes(whole[: len(whole) // 2])
    (folder / "text.pt2").write_text("hello")
    torch.save(model.state_dict(), folder / "weights.pt")
    edits = {"custom": (b"aten.tanh", b"mine.tanh"), "class": (b"builtins.tuple", b"mine.outputs.Logits")}
    for stem, edit in edits.items():
        with (
            zipfile.ZipFile(folder / "xnnpack.pt2") as good,
            zipfile.ZipFile(folder / f"{stem}.pt2", "w") as bad,
        ):
            for name in good.namelist():
                bad.writestr(name, good.read(name).replace(*edit))
    (folder / "good.toml").write_text('schema = 1\nextends = "tosa"\nname = "[red]npu"')
    (folder / "bad.toml").write_text('schema = 1\nextend = "tosa"')
    return folder


@pytest.fixture
def run(files, capsys, monkeypatch):
    monkeypatch.chdir(files)
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_help_and_listing_do_not_import_torch():
    code = """
import sys
from qpasses.cli import main
main(["tables"])
try: main(["check", "--help"])
finally: assert "torch" not in sys.modules"""
    out = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert all(text in out for text in (*builtin_names(), "--table"))


def test_show(run):
    status, out, _ = run("tables show good.toml")
    assert status == 0
    assert all(text in out for text in ("[red]npu", "a16w8", "rsqrt", "max_rank: 6"))
    assert json.loads(run("tables show xnnpack --json")[1])["ops"]["aten.group_norm"]["keep"] is True


def test_validate(run):
    assert run("tables validate good.toml vulkan") == (0, "good.toml: ok\nvulkan: ok\n", "")
    status, out, _ = run("tables validate bad.toml good.toml --json")
    assert (status, [entry["ok"] for entry in json.loads(out)]) == (2, [False, True])


@pytest.mark.parametrize(
    ("arguments", "status", "title"),
    [
        ("ethos-u55.pt2 -t ethos-u55 --strict", 0, "ok"),
        ("xnnpack.pt2 -t xnnpack", 0, "0 errors, 1 warning"),
        ("xnnpack.pt2 -t xnnpack --strict", 1, "0 errors, 1 warning"),
        ("xnnpack.pt2 -t ethos-u55", 1, "3 errors"),
    ],
)
def test_check_exit_status(run, arguments, status, title):
    actual, out, _ = run(f"check {arguments}")
    assert actual == status
    assert f": {title}" in out.splitlines()[0]


def test_check_as_json_and_as_a_page(run, files):
    _, out, _ = run("check xnnpack.pt2 --table xnnpack --json --html page.html")
    assert json.loads(out)["findings"][0]["locations"][0]["module"] == "1"
    assert "float-island" in (files / "page.html").read_text(encoding="utf-8")


def test_benchmark(run):
    status, out, _ = run("benchmark ethos-u55.pt2 -t ethos-u55 --runs 1 --json")
    passes = {timing["name"]: timing for timing in json.loads(out)["passes"]}
    assert status == 0
    assert passes["FoldQDQ"]["nodes_after"] < passes["FoldQDQ"]["nodes_before"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check gone.pt2 -t tosa", "gone.pt2: No such file"),
        ("check . -t tosa", "Is a directory"),
        ("check cut.pt2 -t tosa", "truncated"),
        ("check text.pt2 -t tosa", "not a .pt2 archive"),
        ("check weights.pt -t tosa", "holds no exported program"),
        ("check custom.pt2 -t tosa", "mine.tanh"),
        ("check class.pt2 -t tosa", "--import mine.outputs`"),
        ("check xnnpack.pt2 -t tossa", "Did you mean 'tosa'"),
        ("check xnnpack.pt2 -t tosa --import no_such_module", "Cannot import"),
        ("check xnnpack.pt2 -t tosa --html no/page.html", "Cannot write"),
        ("benchmark xnnpack.pt2 -t tosa --passes FoldQQ", "Did you mean 'FoldQDQ'"),
        ("benchmark xnnpack.pt2 -t tosa --runs 0", "1 or more"),
        ("tables validate bad.toml", "bad.toml: unknown key 'extend'. Did you mean 'extends'"),
    ],
)
def test_bad_input_gives_one_line(run, line, message):
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
