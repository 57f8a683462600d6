"""The player in Chromium: as a saved file, and in JupyterLab."""

import nbformat
import pytest
import torch
from nbformat.v4 import new_code_cell, new_notebook
from torch import nn

from accumlab.course import step_through
from accumlab.experiments import models
from tests.course.test_player import running_total, shared_forward
from tests.lessons.browser import chromium, command, jupyterlab, notebook_at, page_at, run_all

pytestmark = pytest.mark.slow
CORNERS = "[...document.querySelectorAll('.box .body')].map(box => JSON.stringify(box.getBoundingClientRect()))"
# The brightness of the caption's text and of what lies behind it.
BRIGHTNESS = """['color', 'backgroundColor'].map(part => {
    const [red, green, blue] = getComputedStyle(document.querySelector('.accumlab-player'))[part].match(/[\\d.]+/g);
    return (+red + +green + +blue) / 3;
})"""
TOO_WIDE = "[...document.querySelectorAll('.accumlab-player')].some(player => player.scrollWidth > player.clientWidth)"
CELL = """%%step_through --raises "second time"
y = torch.ones(2, requires_grad=True).exp()
for i in range(2):
    y[i].backward()
"""
SNAPSHOT = """import accumlab
model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(20)))
accumlab.snapshot(model(torch.ones(1, 2)), model=model)
"""


@pytest.fixture(scope="class")
def tab():
    with page_at("about:blank", width=900) as page:
        page.set_default_timeout(60_000)
        yield page


@pytest.fixture
def play(tab, tmp_path):
    """Opens a saved recording. Afterwards, holds that it raised nothing and asked for nothing."""
    seen = []

    def open_saved(function, *args):
        steps = step_through(function, *args)
        steps.save(tmp_path / "loop.html")
        tab.goto((tmp_path / "loop.html").as_uri())
        return steps

    def note(event):
        seen.append(getattr(event, "url", event))

    for kind in ("pageerror", "request"):
        tab.on(kind, note)
    yield open_saved
    for kind in ("pageerror", "request"):
        tab.remove_listener(kind, note)
    assert seen == [(tmp_path / "loop.html").as_uri()]


class TestSavedFile:
    def test_keys_buttons_and_slider_move_through_the_frames_while_boxes_stay(self, tab, play):
        steps = play(running_total, [1.0, 2.0, 4.0])
        corners, visible = tab.evaluate(CORNERS), []
        for frame in steps.frames:
            assert tab.locator(".caption").inner_text() == frame.caption.replace("`", "")
            assert tab.locator(".row.current").inner_text().endswith(frame.source)
            assert tab.evaluate(CORNERS) == corners
            visible.append(tab.locator(".box:not(.future)").count())
            tab.keyboard.press("ArrowRight")
        assert visible == [0, 0, 0, 3, 3, 3, 5, 5, 5, 7, 7, 7, 7]

        tab.get_by_label("Previous line").click()
        tab.keyboard.press("ArrowLeft")
        assert (
            tab.locator(".position").inner_text() == "11 of 13 · iteration 3"
            and tab.locator(".box.walked").count() == 6
        )
        assert tab.locator(".share").all_text_contents() == ["call 1A1", "call 2AB3", "call 3ABC7"]
        late = float(tab.locator(".cursor").get_attribute("x1"))
        tab.get_by_label("Frame").fill("3")
        assert tab.locator(".share").count() == 0 and float(tab.locator(".cursor").get_attribute("x1")) < late
        tab.get_by_label("Frame").fill("11")
        tab.get_by_label("Play or pause").click()
        assert tab.locator(".position").inner_text() == "13 of 13"

    def test_an_error_opens_on_its_node_and_is_readable_in_both_themes(self, tab, play):
        play(shared_forward)
        assert "second time" in tab.locator(".error").inner_text()
        assert tab.locator(".box.fault").text_content().startswith("Multensors FREEDraised here")
        for scheme, sign in (("dark", 1), ("light", -1)):
            tab.emulate_media(color_scheme=scheme)
            text, background = tab.evaluate(BRIGHTNESS)
            assert sign * (text - background) > 150 and not tab.evaluate(TOO_WIDE)
        tab.keyboard.press("Home")
        assert tab.locator(".error").is_hidden() and tab.locator(".box.fault").count() == 0

    def test_hovering_tells_line_module_and_saved_tensors_and_all_of_it_stays_text(self, tab, play):
        def hostile(model):
            out = next(model.children())(torch.ones(5, 2))  # </script><img src=x onerror=alert(1)>
            raise ValueError(f"<img src=x> {len(out)}")

        play(hostile, nn.ModuleDict({"<img src=x>": nn.Linear(2, 2)}))
        tab.locator(".box.alive .body").hover()
        tip = tab.locator(".tip").inner_text()
        assert all(
            text in tip for text in ("out = next(", "module model.<img src=x>", "[5, 2], 40 bytes", "held by out")
        )
        assert "</script><img" in tab.locator(".source").inner_text() and tab.locator("img").count() == 0

    def test_a_model_opens_down_to_one_operation_and_closes_and_the_picture_pans_and_zooms(self, tab, play):
        def step(model):
            loss = model(torch.zeros(1, 4, dtype=torch.long)).mean()
            loss.backward()

        play(step, models.Transformer(depth=12))
        first_view = tab.evaluate(CORNERS)
        for title in ("blocks × 12", "blocks.0", "0.mlp"):
            tab.locator(".box.opens:not(.open)", has_text=title).first.locator(".body").click()
        tab.locator(".box.opens:not(.open)", has_text="mlp.1").press("Enter")
        assert tab.locator(".box.open").count() == 4 and tab.locator(".box.alive", has_text="Addmm").count() == 1
        corners = tab.evaluate(CORNERS)
        tab.keyboard.press("ArrowRight")
        assert tab.evaluate(CORNERS) == corners and tab.locator(".box.freed", has_text="Addmm").count() == 1

        pane = tab.locator(".pane")
        pane.hover(position={"x": 60, "y": 300})
        top = pane.evaluate("pane => pane.scrollTop")
        tab.mouse.down()
        pane.hover(position={"x": 60, "y": 200}, force=True)
        tab.mouse.up()
        assert pane.evaluate("pane => pane.scrollTop") == top + 100 and tab.locator(".box.open").count() == 4
        tab.locator(".box.open").first.press("Enter")
        assert tab.evaluate(CORNERS) == first_view
        width = pane.locator("svg").bounding_box()["width"]
        tab.get_by_label("Zoom in").click()
        assert pane.locator("svg").bounding_box()["width"] == pytest.approx(1.25 * width, abs=1)


def test_in_jupyterlab_it_plays_without_its_kernel_and_is_saved_as_a_picture(tmp_path):
    chromium()
    cells = [new_code_cell("import torch\n%load_ext accumlab"), new_code_cell(CELL), new_code_cell(SNAPSHOT)]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    with jupyterlab(tmp_path, theme="JupyterLab Dark") as server:
        nbformat.write(new_notebook(cells=cells, metadata=kernel), tmp_path / "lessons" / "a.ipynb")
        with notebook_at(server, "a.ipynb", width=900) as page:
            run_all(page)
            page.locator(".box.fault").wait_for()
            text, background = page.evaluate(BRIGHTNESS)
            assert text - background > 150 and not page.evaluate(TOO_WIDE)
            graph = page.locator(".accumlab-graph")
            graph.get_by_text("AddmmBackward0 × 20").click()
            graph.get_by_text("layers 0 to 19: 160 bytes").click()  # the frame's heading
            graph.get_by_text("AddmmBackward0 × 20").wait_for()
            with page.expect_download() as download:
                page.get_by_label("Save this player").click()
            download.value.save_as(tmp_path / "player.html")
            page.locator(".caption").click()
            page.keyboard.press("Shift+Enter")  # it reaches the notebook, which runs the cell again
            page.locator(".jp-InputPrompt", has_text="[4]").wait_for()
            command(page, "docmanager:save")
            page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
            page.locator(".caption").click()
            page.keyboard.press("ArrowLeft")
            assert page.locator(".position").inner_text() == "4 of 5 · iteration 2"
            saved = page.context.browser.new_page()
            saved.goto((tmp_path / "player.html").as_uri())
            assert saved.locator(".box.fault").count() == 1
    note, picture = nbformat.read(tmp_path / "lessons" / "a.ipynb", 4).cells[1].outputs
    assert "still picture" in note.data["text/plain"] and set(picture.data) == {"image/png", "text/plain"}
