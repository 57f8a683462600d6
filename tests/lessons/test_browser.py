"""What a learner sees in JupyterLab."""

from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from accumlab._jupyter import STILL
from tests.lessons.browser import (
    chromium,
    command,
    drag,
    jupyterlab,
    kernel_of,
    lab_at,
    notebook_at,
    opened,
    page_at,
    run_all,
    wait_for,
)
from tests.lessons.test_notebooks import (
    FOLDER,
    MOVE_EVERY_CONTROL,
    PLAYGROUND,
    PRINTED,
    PUZZLES,
    code,
    each_notebook,
    has_panel,
    has_player,
    shown,
)

pytestmark = [pytest.mark.slow, pytest.mark.lessons]
# Lesson 08 works in other processes, and the libraries of 12 and 13 choose among the devices that they know.
ONLY_ON_THE_CPU = ("08", "12", "13", PUZZLES.name)
RUN_IN_THE_KERNEL = """async code => {
    const kernel = window.jupyterapp.shell.currentWidget.sessionContext.session.kernel;
    return (await kernel.requestExecute({code, silent: true}).done).content.evalue ?? null;
}"""
NOTEBOOK = "window.jupyterapp.shell.currentWidget.model.toString()"
PICTURES = "[...document.querySelectorAll('.jp-OutputArea-output img')].filter(image => image.naturalWidth > 50).length"
# Whatever doesn't fit in its output, or is cut short inside its own box.
CUT_OFF = """[...document.querySelectorAll(
    '.jp-OutputArea-output :is(table, img, .widget-readout, button, .accumlab-player)')]
    .filter(element => {
        const room = element.closest('.jp-OutputArea-output, .widget-slider').getBoundingClientRect();
        return element.getBoundingClientRect().right > room.right + 1 || element.scrollWidth > element.clientWidth + 1;
    }).map(element => element.outerHTML.slice(0, 200))"""
OPACITY = "getComputedStyle(document.querySelector('img.widget-image')).opacity"
MOVE_ONE = """
for _panel in list(course.Panel.every)[:1]:
    _name, _control = next(iter(_panel.controls.items()))
    _control.value = next(value for value in _panel.options[_name][::-1] if value != _control.value)
    assert _panel.error is None, _panel.error
"""
QUICK_PANEL = """
from accumlab import course
def draw(size):
    return course.side_by_side(f"The size is {size}", course.panes.bars("a pane", {"size": size}, "x", least=30))
course.panel(draw, size=range(1, 31))
"""
FAILING_PANEL = """
import time
from accumlab import course
def draw(size=1):
    time.sleep(600 if size == 3 else 0)
    return course.bars("a picture", {"x": {"a": 1 / (size - 2)}})
course.panel(draw, size=[1, 2, 3, 4])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="class")
def lab(folder):
    """One page for several tests, because JupyterLab takes seconds to load."""
    chromium()
    with jupyterlab(folder, forks_kernels=True) as server, lab_at(server, width=900) as page:
        yield page


def write_notebook(path, source):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(new_notebook(cells=[new_code_cell(source)], metadata=kernel), path)


def stored(path):
    """How many pictures a lesson has, and how many of those are panels, players, and graphs that open."""
    cells = code(nbformat.read(path, as_version=4))
    bundles = [output.get("data", {}) for cell in cells for output in cell.outputs]
    pictures = sum("image/" in " ".join(data) or "<img" in data.get("text/html", "") for data in bundles)
    panels, players = sum(map(has_panel, cells)), sum(map(has_player, cells))
    return pictures, panels, players, sum(data.get("text/plain") == STILL for data in bundles) - panels - players


def expect_stills(page, path):
    pictures, *widgets = stored(path)
    wait_for(page, f"{PICTURES} === {pictures}", timeout=30_000)
    assert page.locator(".jp-OutputArea-output", has_text="run this cell after those above").count() == sum(widgets)
    assert page.locator(".jupyter-widgets").count() == 0


def expect_every_cell_to_run_again(error_from, path):
    """The symptom comes again first, so that the rest meets its new results. Then backwards, as a reader scrolls up."""
    assert error_from("1 / 0") == "ZeroDivisionError"
    cells = code(nbformat.read(path, as_version=4))
    for cell in [cells[2], *cells[::-1]]:
        assert error_from(cell.source) is None, cell.source
        assert error_from(MOVE_ONE) is None, cell.source


class TestInANarrowWindow:
    @each_notebook
    def test_a_lesson_shows_every_picture_and_its_cells_run_again_in_another_order(self, lab, folder, path):
        """These are one test because each needs a whole run of the lesson first.

        That run is on the stand-in for a GPU, since the first tier has run the lesson on the CPU.
        """
        pictures, panels, players, graphs = stored(path)
        printed = PRINTED.get(path.name[:2], [])
        with opened(lab, path.name) as page:
            assert page.locator("#filebrowser").is_visible()
            expect_stills(page, path)
            assert page.evaluate(CUT_OFF) == []

            if not path.name.startswith(ONLY_ON_THE_CPU):
                assert page.evaluate(RUN_IN_THE_KERNEL, "import tests.platforms.stand_in") is None
                printed = [*printed, " on standin"]
            run_all(page)
            wait_for(page, f"document.querySelectorAll('img.widget-image').length === {panels}")
            wait_for(page, f"document.querySelectorAll('.accumlab-player .caption').length === {players}")
            wait_for(page, f"document.querySelectorAll('.accumlab-graph svg').length === {graphs}")
            wait_for(page, f"{PICTURES} === {pictures - players - graphs}")
            assert page.locator("[data-mime-type$='jupyter.error'], [data-mime-type$='stderr']").all_inner_texts() == []
            outputs = shown(code(nbformat.reads(page.evaluate(NOTEBOOK), as_version=4)))
            assert [text for text in printed if text not in outputs] == []
            for slider in page.locator(".widget-slider .noUi-handle").all():
                slider.press("End")  # the longest value
            assert page.evaluate(CUT_OFF) == []

            with kernel_of(page, folder) as error_from:
                if not path.name.startswith(ONLY_ON_THE_CPU):
                    assert error_from(MOVE_EVERY_CONTROL) is None
                if path != PLAYGROUND:
                    expect_every_cell_to_run_again(error_from, path)

    def test_pictures_come_while_a_slider_is_still_held_and_the_last_one_matches_it(self, lab, folder):
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(
            new_notebook(cells=[new_code_cell(QUICK_PANEL)], metadata=kernel), folder / "lessons" / "b.ipynb"
        )
        with opened(lab, "b.ipynb") as page:
            run_all(page)
            panel = page.locator(".accumlab-panel")
            assert drag(page, panel, seconds=5) > 0
            panel.locator("[role=status]", has_text="The size is 30").wait_for(state="attached")

    def test_a_picture_that_no_longer_matches_its_controls_is_dimmed(self, lab, folder):
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(
            new_notebook(cells=[new_code_cell(FAILING_PANEL)], metadata=kernel), folder / "lessons" / "a.ipynb"
        )
        with opened(lab, "a.ipynb") as page:
            run_all(page)
            slider = page.locator(".widget-slider .noUi-handle")
            slider.wait_for()
            assert page.evaluate(OPACITY) == "1"

            slider.press("ArrowRight")
            page.locator(".widget-html", has_text="ZeroDivisionError").wait_for()
            wait_for(page, f"{OPACITY} === '0.25'")
            slider.press("ArrowLeft")
            wait_for(page, f"{OPACITY} === '1'")

            slider.press("End")
            slider.press("ArrowLeft")
            wait_for(page, f"{OPACITY} === '0.25'")
            command(page, "notebook:interrupt-kernel")
            page.locator(".widget-html", has_text="Interrupted").wait_for()
            assert page.evaluate(OPACITY) == "0.25"


def test_run_all_move_a_slider_save_and_open_it_again_after_a_restart(tmp_path):
    chromium()
    path = FOLDER / "00_start_here.ipynb"
    with jupyterlab(tmp_path) as (address, token):
        assert address.startswith("http://127.0.0.1:") and len(token) >= 32
        with pytest.raises(HTTPError, match="403"):
            build_opener(ProxyHandler({})).open(address + "api/contents")
        with page_at(f"{address}?token={token}") as page:
            run_all(page)
            assert page.evaluate("window.jupyterapp.shell.currentWidget.title.label") == path.name
            image = page.locator("img.widget-image")
            wait_for(page, "document.querySelector('img.widget-image')?.naturalWidth > 0")
            command(page, "docmanager:save")  # which must leave the panel on the page alive
            before, source = image.screenshot(), image.get_attribute("src")
            page.locator(".widget-slider .noUi-handle").press("ArrowRight")
            wait_for(page, "old => document.querySelector('img.widget-image').src !== old", arg=source)
            page.locator(".widget-html [role=status]", has_text="Micro-batches of 16").wait_for(state="attached")
            assert image.screenshot() != before
            assert page.locator(".jp-OutputArea-output img[alt*='1/8 of the memory']").count() == 1
            command(page, "docmanager:save")
    assert (tmp_path / "lessons" / path.name).read_bytes() != path.read_bytes()
    with jupyterlab(tmp_path) as again, notebook_at(again, path.name) as page:
        expect_stills(page, path)
