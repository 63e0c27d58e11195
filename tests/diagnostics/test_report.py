import json
import math
import os
import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright
from rich.console import Console
from torch import nn

import qpasses as qp
from qpasses.diagnostics.blocks import RegionMap, Tile
from qpasses.diagnostics.compare_report import CompareReport, Layer

NAMES = ["<script>", "[red]", "<img src=x>", "&amp;{{1}}", ":smile:", "naïve 層"]


@pytest.fixture(scope="module")
def report():
    """Of a model whose modules have awkward names, with a float island in the middle."""
    torch.manual_seed(0)
    model = nn.Sequential()
    for name in NAMES:
        model.add_module(name, nn.Tanh() if name == "[red]" else nn.Linear(8, 8))
    batches = [torch.randn(16, 8) for _ in range(2)]
    return qp.compare(model, qp.quantize(model, batches, "generic", overrides={"[red]": "float"}), batches)


def made_up(names):
    layers = [
        Layer(name, i / 1e6, "rounding", 9 + i % 97, 40, math.inf, -3, 41) for i, name in enumerate(names)
    ]
    tiles = [Tile(("integer", "float", "cpu")[i % 3], 1 + 7 * i, "add", "block") for i in range(60)]
    return CompareReport("Net", 1, {"output_0": 20.0}, tuple(layers), True, RegionMap(tiles))


class TestTerminal:
    def test_names_show_as_typed(self, report):
        console = Console(width=100, force_terminal=True)
        with console.capture() as capture:
            console.print(report)
        for text in capture.get(), str(report):
            assert all(f"\n{name} " in text for name in NAMES)

    def test_control_characters_are_spelled_out(self):
        text = str(made_up(["a\x1b[2Jb\u202e"]))
        assert r"a\x1b[2Jb\u202e" in text
        assert "\x1b" not in text

    def test_a_long_report_shows_its_worst(self):
        text = str(made_up([f"layer{i}" for i in range(500)]))
        assert "layer499 causes" in text
        assert "And 490 more" in text
        assert len(text.splitlines()) < 25


class TestFiles:
    def test_json_is_strict(self, report, tmp_path):
        report.save(tmp_path / "report.json")
        data = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
        assert [layer["name"] for layer in data["layers"]] == NAMES
        assert [float(layer["added"]) for layer in data["layers"]] == [layer.added for layer in report]
        assert report["[red]"].added == math.inf

    def test_a_path_that_cannot_be_written(self, report, tmp_path):
        with pytest.raises(qp.QPassesError, match=r"Cannot write .*missing"):
            report.save(tmp_path / "missing" / "report.html")


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("Needs chromium.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a saved report, or a page of HTML. It may load nothing else, and raise no error."""
    page, file, faults = browser.new_page(), tmp_path / "report.html", []
    page.on("request", lambda request: request.url == file.as_uri() or faults.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))

    def load(content):
        file.write_text(content, encoding="utf-8") if isinstance(content, str) else content.save(file)
        page.goto(file.as_uri())
        return page

    yield load
    page.close()
    assert not faults


def column(page, index):
    return page.locator(f"tbody tr:not([hidden]) td:nth-child({index})").all_text_contents()


class TestPage:
    def test_names_show_as_typed(self, show, report):
        page = show(report)
        assert column(page, 1) == [layer.name for layer in report.worst(len(NAMES))]
        assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
        for strip, layer in zip(page.locator(".plot rect").all(), report, strict=True):
            strip.hover()
            reading = page.locator("output").first.inner_text()
            assert reading.startswith(f"{layer.name} · At each layer's output {layer.sqnr:.1f} dB")

    def test_a_quote_stays_inside_its_attribute(self, show):
        page = show(made_up([name := '"><b>']))
        assert page.locator(".plot rect").get_attribute("data-about").startswith(name)

    def test_the_float_island_lies_between_integer_regions(self, show, report):
        tiles = (page := show(report)).locator(".regions li")
        assert [tile.get_attribute("class") for tile in tiles.all()] == ["integer", "float", "integer"]
        tiles.nth(1).hover()
        assert page.locator("output").last.inner_text() == "float · 1 op: tanh · [red]"

    def test_sorts_numbers_by_value_and_filters(self, show):
        page = show(made_up(names := [f"layer{i}" for i in range(500)]))
        for descending in False, True:
            page.get_by_role("button", name="SQNR").click()
            assert column(page, 4) == sorted(column(page, 4), key=float, reverse=descending)
        page.get_by_role("button", name="Layer").press("Enter")
        assert column(page, 1) == names
        page.get_by_role("searchbox").fill("LAYER49")
        assert column(page, 1) == ["layer49", *names[490:]]

    @pytest.mark.parametrize("width", [360, 1400])
    def test_500_layers_fit_the_window(self, show, width):
        page = show(made_up([f"{'long_name' * 12}.{i}" for i in range(500)]))
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate("document.querySelector('polyline').points.length") == 500
        assert page.locator("polyline").bounding_box()["width"] > 0.7 * width

    def test_two_reports_in_a_notebook(self, show, report):
        page = show(f"<meta charset=utf-8><h1>Notes</h1>{report._repr_html_() * 2}")
        page.get_by_role("button", name="Added").last.click()
        added = column(page, 5)
        assert added[:6] == [f"{layer.added:.1f}" for layer in report.worst(6)]
        assert added[6:] == sorted(added[:6], key=float)
        assert page.evaluate("getComputedStyle(document.querySelector('h1')).fontSize") == "32px"
