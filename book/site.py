"""Have Sphinx build the site. Any warning fails it, and the last good site then stays in place."""

import shutil
import sys
import tempfile
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace, patch_docutils

from book import BookError
from book.links import broken_links
from book.search import add_known_errors

HERE = Path(__file__).resolve().parent


def build_site(root: Path, runs: dict[str, Path], work: Path, check_web_links: bool = False) -> Path:
    """Returns the front page of `work/html`."""
    work.mkdir(parents=True, exist_ok=True)
    site = work / "html"
    with tempfile.TemporaryDirectory(dir=work) as folder:
        draft = Path(folder) / "html"
        _sphinx("html", root, runs, draft)
        shutil.copy(draft / "README.html", draft / "index.html")
        if broken := broken_links(draft):
            raise BookError("fix these links:\n" + "\n".join(broken))
        add_known_errors(draft)
        if check_web_links:
            _sphinx("linkcheck", root, runs, Path(folder) / "links")
        if site.exists():
            shutil.rmtree(site)
        draft.rename(site)
    return site / "index.html"


def _sphinx(builder: str, root: Path, runs: dict[str, Path], target: Path) -> None:
    settings = {"book_runs": {stem: str(path) for stem, path in runs.items()}}
    trees = target.with_name(f"{builder}-trees")
    with patch_docutils(HERE), docutils_namespace():
        app = Sphinx(root, HERE, target, trees, builder, settings, None, sys.stderr, warningiserror=True)
        app.build()
    if app.statuscode:
        raise BookError("fix what the warnings above point to")
