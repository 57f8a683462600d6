"""The built book, in Chromium. Run `python3 start.py book` first."""

import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import nbformat
import pytest
import torch
from playwright.sync_api import expect

from tests.lessons.browser import page_at
from tests.lessons.test_notebooks import PUZZLES, code, has_panel, has_player, tagged

ROOT = Path(__file__).parents[2]
SITE = ROOT / "build" / "book" / "html"
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
PAGES = [
    path.relative_to(ROOT).with_suffix(".html").as_posix() for path in [*NOTEBOOKS, *sorted(ROOT.glob("docs/*.md"))]
]
PHONE, DESK = {"width": 375, "height": 740}, {"width": 1300, "height": 1000}
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem.split("_")[0])
# The mean of a colour's channels, for an element's text and for the nearest solid colour behind it.
BRIGHTNESS = """element => {
    const channels = (element, part) => getComputedStyle(element)[part].match(/[\\d.]+/g).map(Number);
    let behind = element;
    while (channels(behind, 'backgroundColor')[3] < 1) behind = behind.parentElement;
    return [channels(element, 'color'), channels(behind, 'backgroundColor')].map(([r, g, b]) => (r + g + b) / 3);
}"""
# What sticks out of the window, and can't be reached by scrolling a box of its own.
CUT_OFF = """[...document.querySelectorAll('article *')].filter(element => {
    if (!element.checkVisibility() || element.getBoundingClientRect().right <= innerWidth + 1) return false;
    for (let box = element.parentElement; box.tagName !== 'ARTICLE'; box = box.parentElement) {
        if (getComputedStyle(box).overflowX === 'auto') return false;
    }
    return true;
}).map(element => element.outerHTML.slice(0, 100))"""


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def address():
    """Served from a subfolder, as GitHub Pages does."""
    assert SITE.is_dir(), "there is no book to test; run `python3 start.py book` first"
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=SITE.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{SITE.name}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    with page_at("about:blank") as page:
        expect.set_options(timeout=30_000)
        yield page.context.browser


@pytest.fixture
def page(browser, address):
    """Afterwards, holds that no script failed, no file was missing, and nothing was asked of the network."""
    page, faults = browser.new_page(viewport=DESK, base_url=address), []

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith((address, SITE.as_uri())), refuse)
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("response", lambda response: response.status >= 400 and faults.append(response.url))
    yield page
    page.close()
    assert faults == []


def open_lesson(page, path):
    page.goto(f"notebooks/{path.stem}.html")
    return nbformat.read(path, as_version=4)


def loaded(image):
    image.scroll_into_view_if_needed()
    assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") > 100
    return image.get_attribute("src")


def step_to_the_end(player):
    """Returns each frame's caption."""
    player.press("Home")
    captions = []
    frames = int(player.get_by_label("Frame", exact=True).get_attribute("max")) + 1
    for number in range(1, frames + 1):
        position, caption = player.locator(".position, .caption").all_inner_texts()
        assert position.startswith(f"{number} of {frames}")
        captions.append(caption)
        player.page.keyboard.press("ArrowRight")
    return captions


def expect_every_player_to_step_through_its_frames(page, notebook):
    players = page.locator(".accumlab-player").all()
    assert len(players) >= sum(map(has_player, code(notebook)))
    assert len(players) == page.locator(".book-player").count()
    for player in players:
        assert len(set(step_to_the_end(player))) > 1
    assert "This is a still picture" not in page.locator("article").inner_text()


def expect_every_panels_controls_to_change_its_picture(page, notebook):
    panels = page.locator(".book-panel").all()
    assert len(panels) == sum(map(has_panel, code(notebook)))
    assert panels or page.url.endswith(f"{PUZZLES.stem}.html")
    for panel in panels:
        expect(panel).to_contain_text("pictures that were drawn when the book was built")
        image = panel.locator("img")
        for field in panel.locator("input, select").all():
            seen = set()
            for key in ("Home", "End"):
                field.press(key)
                seen.add(loaded(image))
            assert len(seen) == 2, field.locator("..").inner_text()
        assert panel.get_by_role("status").text_content() == image.get_attribute("alt")


def test_a_panel_shows_the_picture_that_its_controls_name(page):
    open_lesson(page, NOTEBOOKS[1])
    panel = page.locator(".book-panel")
    image = panel.locator("img")
    assert image.get_attribute("alt").startswith("Batch of 4: retain_graph")
    panel.get_by_role("slider").press("End")
    panel.get_by_role("combobox").select_option("forward_per_sample")
    assert image.get_attribute("alt").startswith("Batch of 8: forward_per_sample")
    assert panel.get_by_role("slider").get_attribute("aria-valuetext") == "8"
    assert panel.locator(".book-value").inner_text() == "8"


def expect_solutions_to_be_folded_until_clicked(page, notebook):
    solutions = page.locator("details", has=page.locator("summary", has_text="Solution")).all()
    assert len(solutions) == len(tagged(notebook, "solution"))
    for solution in solutions:
        expect(solution.locator("pre").first).to_be_hidden()
        solution.locator("summary").click()
        expect(solution.locator("pre").first).to_be_visible()


def expect_it_to_fit_a_phone_and_its_pictures_to_load(page):
    page.set_viewport_size(PHONE)
    assert all(player.bounding_box()["height"] <= PHONE["height"] for player in page.locator(".accumlab-player").all())
    page.evaluate("document.querySelectorAll('article details').forEach(fold => fold.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert page.evaluate(CUT_OFF) == []
    for player in page.locator(".accumlab-player").all():
        assert player.evaluate("player => player.scrollWidth <= player.clientWidth")
    for image in page.locator("article img:visible").all():
        assert loaded(image) and len(image.get_attribute("alt")) > 20


@each_notebook
def test_a_lessons_page(page, path):
    """These are one test because loading the page takes longer than any of them."""
    notebook = open_lesson(page, path)
    too_wide = "blocks => blocks.filter(block => block.scrollWidth > block.clientWidth).map(block => block.innerText)"
    assert page.locator("article .highlight pre:visible").evaluate_all(too_wide) == []
    expect_every_player_to_step_through_its_frames(page, notebook)
    expect_every_panels_controls_to_change_its_picture(page, notebook)
    expect_solutions_to_be_folded_until_clicked(page, notebook)
    expect_it_to_fit_a_phone_and_its_pictures_to_load(page)


@pytest.mark.parametrize("name", ["index.html", *(name for name in PAGES if name.startswith("docs/"))])
def test_a_page_of_the_manual(page, name):
    page.goto(name)
    expect_it_to_fit_a_phone_and_its_pictures_to_load(page)


@pytest.mark.parametrize("size", [DESK, PHONE], ids=["desk", "phone"])
def test_the_contents_lead_to_every_page(page, address, size):
    page.set_viewport_size(size)
    page.goto("./")
    if size == PHONE:
        page.locator(".primary-toggle:visible").click()
    links = page.locator(".bd-docs-nav a")
    assert {address + name for name in PAGES} <= set(links.evaluate_all("links => links.map(link => link.href)"))
    links.filter(has_text="BatchNorm").first.click()
    expect(page.locator("article h1")).to_contain_text("BatchNorm")
    page.locator(".right-next").click()
    expect(page.locator("article h1")).to_contain_text("07")


def second_backward():
    loss = torch.ones(2, requires_grad=True).exp().sum()
    loss.backward()
    loss.backward()


def changed_in_place():
    torch.ones(3, 7, requires_grad=True).exp().add_(1).sum().backward()


def unscaled_twice():
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD([weight := torch.ones((), requires_grad=True)])
    scaler.scale(weight).backward()
    scaler.unscale_(optimizer)
    scaler.unscale_(optimizer)


def full_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 8 GiB")


@pytest.mark.parametrize(
    ("fail", "place"),
    [
        (second_backward, "01_"),
        (changed_in_place, "05_graphs_that_never_die.html#the-in-place-error"),
        (unscaled_twice, "07_"),
        (full_gpu, "04_"),
        (lambda: torch.nn.BatchNorm1d(3)(torch.ones(1, 3)), "06_"),
        (lambda: torch.ones(2, requires_grad=True).numpy(), "05_graphs_that_never_die.html#the-logging-leak"),
        (lambda: torch.ones(()).numpy()[0], "05_graphs_that_never_die.html#the-logging-leak"),
    ],
)
def test_an_error_that_is_pasted_whole_leads_to_its_section(page, fail, place):
    error = pytest.raises((RuntimeError, ValueError, IndexError), fail).exconly()
    page.goto("./")
    page.locator(".search-button__button:visible").first.click()
    page.locator("input[type=search]:visible").fill(error)
    page.keyboard.press("Enter")
    page.wait_for_url("**/search.html?*")
    expect(page.locator(f"ul.search a[href*='notebooks/{place[:3]}']").first).to_be_visible()
    page.locator(".book-errors a").first.click()
    assert f"notebooks/{place}" in page.url


def test_text_players_and_formulas_follow_the_theme(page):
    page.emulate_media(color_scheme="dark")
    open_lesson(page, NOTEBOOKS[3])
    parts = [".accumlab-player", ".book-label", ".book-formula svg path", ".cell_output td", ".cell_output pre"]
    for part in parts:
        text, behind = page.locator(part).first.evaluate(BRIGHTNESS)
        assert text > behind + 100, part
    page.locator(".theme-switch-button:visible").first.click()
    if (choice := page.locator("[data-mode=light].dropdown-item:visible")).count():
        choice.click()
    expect(page.locator("html")).to_have_attribute("data-theme", "light")
    for part in parts:
        text, behind = page.locator(part).first.evaluate(BRIGHTNESS)
        assert behind > text + 100, part


def test_it_works_from_a_folder_with_no_server(page):
    page.goto((SITE / "notebooks" / f"{NOTEBOOKS[3].stem}.html").as_uri())
    assert len(step_to_the_end(page.locator(".accumlab-player").first)) > 1
    image = page.locator(".book-panel img")
    before = loaded(image)
    page.locator(".book-panel input").first.press("End")
    assert loaded(image) != before
