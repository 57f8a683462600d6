import io
import math

import numpy as np
import pytest
import torch
from matplotlib.colors import to_rgb
from PIL import Image

import accumlab
from accumlab import _plotting as look
from accumlab import course
from accumlab.course import figure_cache, panes, side_by_side


def pixels(*row):
    return np.asarray(Image.open(io.BytesIO(side_by_side("A finding", *row).png())))


def where(image, colour):
    """The rows and columns of the pixels in a colour, above the legend."""
    return np.nonzero((image[:250] == np.round(255 * np.array(to_rgb(colour)))).all(2))


def curve(at, values=(1, 4, 2)):
    return panes.curves("a curve", {"detach": values}, "size", "error", x=[1, 2, 4], at=at, log="x", ylim=(0, 5))


def test_a_move_keeps_the_backdrop_and_leaves_nothing_of_the_last_picture():
    figure_cache._cached_backdrop.cache_clear()
    first, second, again = (pixels(curve(at)) for at in (1, 4, 1))
    assert figure_cache._cached_backdrop.cache_info().misses == 1 and np.array_equal(first, again)
    assert np.median(where(first, look.SLIDER)[1]) < 200 < 600 < np.median(where(second, look.SLIDER)[1])


def test_a_pane_that_fails_leaves_nothing_either():
    def draw(axes):
        axes.plot([1, 4], [1, 4])
        raise ValueError("half drawn")

    before = pixels(curve(1))
    with pytest.raises(ValueError, match="half drawn"):
        pixels(figure_cache.Pane(curve(1).backdrop, draw, ""))
    assert np.array_equal(pixels(curve(1)), before)


def test_a_fourth_pane_starts_a_second_row_and_a_seventh_is_refused():
    assert pixels(*[curve(1)] * 4).shape[0] > 1.8 * pixels(*[curve(1)] * 3).shape[0]
    for wrong in ([], [curve(1)] * 7, [course.bars("a figure", {"x": {"a": 1}})]):
        with pytest.raises(TypeError, match="one to six panes"):
            side_by_side("A finding", *wrong)


def test_numbers_that_are_not_finite_and_names_with_dollar_signs():
    values = {r"$\bad{$": math.inf, "none": math.nan, "small": 0.5}
    picture = side_by_side(r"$\bad{$", panes.bars(r"$\bad{$", values, r"$\bad{$"), curve(2, [math.nan, math.inf, 1]))
    assert picture.png().startswith(b"\x89PNG") and "none nan" in picture.alt and "at 2: detach inf" in picture.alt


def test_bars_are_as_long_as_their_values():
    image = pixels(panes.bars("bars", {"accumulate": 3, "undivided": 1}, "ms"))
    assert np.ptp(where(image, look.BLUE)[1]) / np.ptp(where(image, look.RED)[1]) == pytest.approx(3, rel=0.02)


def test_arrows_end_as_far_from_the_right_gradient_as_the_error_says():
    parts = [torch.tensor([1.0, 0, 1]), torch.tensor([1.0, 0, 0])]
    pane = panes.arrows("arrows", {"undivided": parts}, right=torch.tensor([2.0, 0, 0]))
    assert "undivided ends 0.50 away" in pane.alt and where(pixels(pane), look.RED)[0].size


def test_float16_range_agrees_with_float16():
    values = torch.tensor([2.0**-26, 2.0**-24, 2.0**-15, 1, 65504 * 0.99, 2.0**16, 2.0**17, 2.0**60, 0, 0])
    halves = values[:8].half()
    assert ((halves == 0).sum(), halves.isinf().sum()) == (1, 3)
    assert panes.float16_range("sizes", values).alt == "12% become 0, 25% lose digits, 25% stay accurate, 38% overflow"


def test_spreads_gives_each_micro_batchs_mean():
    pane = panes.spreads("a channel", torch.tensor([1.0, 3, 5, 7]), size=2, shown=4)
    assert "from 2 to 6; the big batch's is 4" in pane.alt and len(set(where(pixels(pane), look.RED)[0] // 20)) >= 2


def test_the_rank_with_fewer_tokens_waits_for_the_all_reduce():
    image = pixels(panes.timelines("ranks", [[10, 20], [50, 40]], longest=120))
    waiting, meeting = where(image, look.PALE), where(image, look.PURPLE)
    working = np.hstack([where(image, colour) for colour in panes.GREENS])
    assert np.median(waiting[0]) < np.median(working[0]) and abs(meeting[1].min() - working[1].max()) < 10


def test_pairs_colours_the_blocks_on_the_diagonal():
    def coloured(size):
        image = pixels(panes.pairs("pairs", torch.zeros(8, 8), size))[:250].astype(int)
        return (image[..., 2] - image[..., 0] > 40).sum()

    assert coloured(2) / coloured(8) == pytest.approx(1 / 4, abs=0.01)


def test_memory_draws_the_kinds_that_there_are():
    with accumlab.track_memory() as nothing:
        pass
    with accumlab.track_memory() as trace:
        torch.ones(1000)
    assert [name for name, _, _ in panes.memory("memory", trace, top=5000).backdrop.keys] == ["other"]
    assert "peaks at 0 bytes" in side_by_side("Nothing", panes.memory("memory", nothing, top=5000)).alt


def test_a_cut_divides_the_weights_between_two_micro_batches():
    def weights(**options):
        return pixels(panes.weights("weights", {"accumulate": [0.5] * 4}, [0.5] * 4, **options))

    columns, bars = np.nonzero((weights() != weights(cuts=[1.5])).any((0, 2)))[0], where(weights(), look.BLUE)[1]
    assert (columns.mean() - bars.min()) / np.ptp(bars) == pytest.approx(0.9 / 3.8, abs=0.01)


def test_a_series_may_have_x_values_of_its_own():
    series = {"big_batch": {8: 3.0}, "accumulate": {2: 1.0, 8: math.inf}}
    assert panes.curves("", series, "size", "MB", at=2).alt == "MB against size, at 2: accumulate 1"
    assert panes.curves("", series, "size", "MB").backdrop.x.ticks == (2, 8)


def test_a_figure_that_stands_alone_has_one_scale_and_a_colour_for_each_scheme():
    figure = course.weights("Two ways", {"first": [1, 0], "second": [0.6, 0.6]}, right=[0.2, 0.2])
    image = np.asarray(Image.open(io.BytesIO(figure.png())).convert("RGB"))
    tops = [where(image, colour)[0].min() for colour in (look.BLUE, look.ORANGE)]
    assert tops[1] - tops[0] == pytest.approx(0.4 / 1.06 * figure.axes[1].bbox.height, abs=2)
