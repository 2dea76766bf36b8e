import io
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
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
    assert sorted(text.get_text() for text in ax.texts) == sorted(NAMES)


@pytest.mark.parametrize("size", [(3.5, 2.2), (9, 6)])
@pytest.mark.parametrize("lams", [20, [1, 0.1, 0]])
def test_long_names_stay_apart_and_inside_among_thousands(size, lams):
    rng = np.random.default_rng(0)
    columns = 3000 if lams == 20 else 30
    names = [f"{j} is a gene with a description that goes on and on" for j in range(columns)]
    wide = pd.DataFrame(rng.normal(size=(200, columns)), columns=names)
    path = jr.path(wide, wide.iloc[:, :12].sum(axis=1), lams=lams)  # curves that end together
    ax = jr.plot.path(path, Figure(size, layout="constrained").subplots())
    ax.figure.draw_without_rendering()
    boxes = [Text.get_window_extent(text) for text in ax.texts]  # without the leaders
    assert len(boxes) >= 8
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(ax.bbox.contains(*box.p0) and ax.bbox.contains(*box.p1) for box in boxes)
    (top,) = ax.child_axes
    counts = dict(zip(path.lams, np.count_nonzero(path.coef, axis=1), strict=True))
    assert len(top.get_xticks()) >= 2
    for lam, label in zip(top.get_xticks(), top.get_xticklabels(), strict=True):
        assert int(label.get_text()) == counts[lam]
        close(top.transData.transform((lam, 0))[0], ax.transData.transform((lam, 0))[0])


def test_no_term_crowds_out_the_others(ax):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"town": pd.Categorical(rng.integers(100, size=2000)), "$x<$": 0.0})
    frame["$x<$"] = rng.normal(size=2000)
    fit = jr.fit(frame, frame["town"].astype(int) + 0.01 * frame["$x<$"], penalty=1e-4 * jr.l2())
    jr.plot.coefficients(fit, ax, most=5)
    shown = [label.get_text() for label in ax.get_yticklabels()]
    largest = fit.to_frame()["coef"].filter(like="town").abs().nlargest(4).index
    assert set(shown) == {*largest, "$x<$"}
    close(ax.collections[-1].get_offsets()[:, 0], fit.to_frame()["coef"][shown])
    assert ax.get_xlabel() == "coefficient (5 of 101 shown)"
    with pytest.raises(ValueError, match="no such terms.*city"):
        jr.plot.coefficients(fit, ax, terms=["city"])


def test_the_intervals_of_a_class(ax):
    found = jr.inference(X[:, :2], np.arange(len(X)) % 3, "multinomial")
    segments = jr.plot.coefficients(found, ax, target=2).collections[0].get_segments()
    close(np.array(segments)[..., 0], np.c_[found.lower[:, 1], found.upper[:, 1]])


def test_calibration_has_each_bins_weighted_means(ax):
    labels, weights = np.where(Y > 0, "yes", "no"), np.random.default_rng(0).uniform(1, 2, len(Y))
    cv = jr.cross_validate(
        X, labels, "logistic", lams=[0.1, 0.01], sample_weight=weights, keep=True
    )
    points = (
        jr.plot.calibration(cv, labels, ax, sample_weight=weights, bins=2).lines[0].get_xydata()
    )
    chances = 1 / (1 + np.exp(-cv.held_out[cv.mean.argmin()]))
    order = np.argsort(chances)
    halves = np.split(order, [np.searchsorted(weights[order].cumsum(), weights.sum() / 2) + 1])
    close(points, [np.average(np.c_[chances, Y > 0][h], 0, weights[h]) for h in halves])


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


def test_targets_and_classes_are_chosen_by_name():
    def drawn(plot, *arguments, **options):
        ax = plot(*arguments, Figure().subplots(), **options)
        parts = [line.get_xydata() for line in ax.lines] + [c.get_offsets() for c in ax.collections]
        return np.concatenate(parts)

    targets = pd.DataFrame({"u": Y, "v": X[:, 3] - Y**2 / 9})
    cv, alone = (jr.cross_validate(X, y, lams=[1, 0.1], keep=True) for y in (targets, targets["v"]))
    for plot in jr.plot.path, jr.plot.cross_validation, jr.plot.coefficients:
        close(drawn(plot, cv, target="v"), drawn(plot, alone), 1e-6)
        with pytest.raises(ValueError, match=r"one of 'u', 'v'.*not 'w'"):
            drawn(plot, cv, target="w")
    wanted = drawn(jr.plot.calibration, alone, targets["v"])
    close(drawn(jr.plot.calibration, cv, targets[["v", "u"]], target="v"), wanted, 1e-6)

    fit = jr.fit(X, 1 + np.arange(len(X)) % 3, "multinomial", jr.l2())
    for target, place in ("1", 0), (3, 2), (0, 0), (-2, 1):
        close(drawn(jr.plot.coefficients, fit, target=target)[-6:, 0], fit.coef[:, place])
    with pytest.raises(ValueError, match="is a name, and also the position of 2"):
        drawn(jr.plot.coefficients, fit, target=1)
