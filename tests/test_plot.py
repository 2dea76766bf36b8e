import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from support import close, least_squares, problem

import jaxreg as jr

X, Y = problem()
NAMES = [r"$\broken{$", "_hidden", "cost in $ and $", "d", "e", "f"]


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.savefig(io.BytesIO())


def test_a_path_shows_each_coefficient_and_names_stay_text(ax):
    path = jr.path(pd.DataFrame(X, columns=NAMES), Y)
    assert jr.plot.path(path, ax) is ax
    close([line.get_ydata() for line in ax.lines], path.coef[::-1].T)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == NAMES


def test_the_curve_of_one_target_at_its_best_grid_point(ax):
    grid = {"l1_ratio": [0.1, 1]}
    cv = jr.cross_validate(X, np.c_[Y, X[:, 0]], penalty=jr.elastic_net, grid=grid, lams=10)
    with pytest.raises(ValueError, match="target="):
        jr.plot.cross_validation(cv, ax)
    curve, least, simplest = jr.plot.cross_validation(cv, ax, target=1).lines
    assert min(curve.get_ydata()) == cv.mean[..., 1].min()
    assert (least.get_xdata()[0], simplest.get_xdata()[0]) == (cv.lam_min[1], cv.lam_1se[1])
    with pytest.raises(ValueError, match="index="):
        jr.plot.path(cv, ax, target=0)
    jr.plot.path(cv, ax, index=1, target=0)


def test_a_history(ax):
    solution = jr.minimize(least_squares, np.zeros(6), (X, Y), history=True)
    close(jr.plot.history(solution, ax).lines[0].get_ydata(), solution.history.residual)


def test_the_marked_contour_touches_the_ball_at_the_fit(ax):
    jr.plot.contours(X[:, :2], Y, jr.l1_ball(0.5), ax)
    contour = ax.collections[1].get_paths()[0].vertices
    assert np.abs(contour).sum(axis=1).min() == pytest.approx(0.5, abs=0.01)
    assert np.abs(ax.lines[1].get_xydata()).sum() == pytest.approx(0.5)
