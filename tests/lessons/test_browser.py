from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.lessons.browser import chromium, jupyterlab, page_at, run_all

pytestmark = pytest.mark.lessons


def test_run_all_then_move_a_slider_and_see_the_picture_change(tmp_path):
    chromium()
    with jupyterlab(tmp_path) as (address, token):
        assert address.startswith("http://127.0.0.1:") and len(token) >= 32
        with pytest.raises(HTTPError, match="403"):
            build_opener(ProxyHandler({})).open(address + "api/contents")
        with page_at(f"{address}?token={token}", height=7000) as page:  # tall, so that every cell is rendered
            run_all(page)
            assert page.evaluate("window.jupyterapp.shell.currentWidget.title.label") == "00_start_here.ipynb"
            image = page.locator("img.widget-image")
            page.wait_for_function("document.querySelector('img.widget-image')?.naturalWidth > 0")
            before, source = image.screenshot(), image.get_attribute("src")
            page.locator(".widget-slider .noUi-handle").press("ArrowRight")
            page.wait_for_function("old => document.querySelector('img.widget-image').src !== old", arg=source)
            page.locator(".widget-html [role=status]", has_text="Micro-batches of 16").wait_for(state="attached")
            assert image.screenshot() != before
            assert page.locator("[data-mime-type='application/vnd.jupyter.error']").count() == 0
            assert page.locator(".jp-OutputArea-output img[alt*='an eighth of the memory']").count() == 1
