"""Sweeps that resume."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from support import child_environment, close, problem

import jaxreg as jr
from jaxreg._sweep import schedule
from jaxreg._sweep.tables import Tables

X, Y = problem()

# The last fold never gets its score, so the child is sure to be killed while at work.
CHILD = """
import sys, time
import jaxreg as jr
from jaxreg._linear.scores import Score
from support import problem

of = Score.of
Score.of = lambda *given: time.sleep(600) if given[-1].split == 5 else of(*given)
jr.cross_validate(*problem(), lams=8, folds=5, checkpoint=sys.argv[1])
"""


def solved_splits(monkeypatch):
    splits, record = [], Tables.record
    monkeypatch.setattr(Tables, "record", lambda *a: splits.append(a[-1].split) or record(*a))
    return splits


def test_a_killed_sweep_resumes_with_the_same_result(tmp_path, monkeypatch):
    whole = jr.cross_validate(X, Y, lams=8, folds=5)
    with subprocess.Popen(
        [sys.executable, "-c", CHILD, tmp_path], env=child_environment()
    ) as child:
        deadline = time.monotonic() + 500
        while child.poll() is None and time.monotonic() < deadline:
            if len(list(tmp_path.glob("chunk-*"))) == 5:
                break
            time.sleep(0.1)
        child.kill()
    splits = solved_splits(monkeypatch)
    resumed = jr.cross_validate(X, Y, lams=8, folds=5, checkpoint=tmp_path)
    assert splits == [5]
    np.testing.assert_array_equal(resumed.scores, whole.scores)
    np.testing.assert_array_equal(resumed.path.coef, whole.path.coef)
    np.testing.assert_array_equal(resumed.path.intercept, whole.path.intercept)


def test_a_checkpoint_serves_other_chunks_and_keeps_multipliers(tmp_path, monkeypatch):
    options = {"penalty": jr.l1_ball(1), "lams": [0.5, 1], "folds": 3, "checkpoint": tmp_path}
    first = jr.cross_validate(X, Y, **options)
    splits = solved_splits(monkeypatch)
    again = jr.cross_validate(X, Y, memory=1000, **options)
    assert not splits
    assert repr(again) == repr(first)
    close(again.path.multiplier, first.path.multiplier, 1e-15)


def scaled(factor):
    return lambda y, z: factor * (y - z) ** 2


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"X": np.where(X[7, 3] == X, 0, X)}, "X"),
        ({"y": Y + 1e-12}, "y"),
        ({"lams": 9}, "lams"),
        ({"seed": 1}, "folds"),
        ({"penalty": jr.l1(np.arange(6))}, "penalty"),
        ({"loss": "huber"}, "loss"),
        ({"score": scaled(2)}, "score"),
        ({"standardize": True}, "fit_intercept or standardize"),
        ({"tol": 1e-3}, "tol"),
    ],
)
def test_a_checkpoint_of_another_sweep_is_refused(tmp_path, change, name):
    options = {"X": X, "y": Y, "lams": 8, "folds": 5, "score": scaled(1), "checkpoint": tmp_path}
    jr.cross_validate(**options)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    jr.cross_validate(**options | {"score": scaled(1)})
    with pytest.raises(ValueError, match=f"with other {name}"):
        jr.cross_validate(**options | change)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="holds something else"):
        jr.path(X, Y, checkpoint=tmp_path)


@pytest.mark.parametrize("has_links", [True, False])
def test_of_two_sweeps_that_find_a_folder_empty_only_one_gets_it(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    def overtaken(descriptor):  # the rival starts and ends while this sweep writes its claim
        monkeypatch.setattr(os, "fsync", lambda _: None)
        jr.path(X, -Y, lams=3, checkpoint=tmp_path)

    monkeypatch.setattr(os, "link", os.link if has_links else refuse)
    monkeypatch.setattr(os, "fsync", overtaken)
    with pytest.raises(ValueError, match="with other y"):
        jr.path(X, Y, lams=3, checkpoint=tmp_path)
    close(jr.path(X, -Y, lams=3, checkpoint=tmp_path).coef, jr.path(X, -Y, lams=3).coef)


def test_a_chunk_of_another_sweep_is_solved_again(tmp_path):
    own = jr.path(X, Y, lams=3, checkpoint=tmp_path / "own")
    jr.path(X, -Y, lams=3, checkpoint=tmp_path / "other")
    for chunk in (tmp_path / "other").glob("chunk-*"):
        shutil.copy(chunk, tmp_path / "own")
    close(jr.path(X, Y, lams=3, checkpoint=tmp_path / "own").coef, own.coef)


def test_a_folder_resumes_on_its_own_grid_after_the_default_has_changed(tmp_path, monkeypatch):
    first = jr.cross_validate(X, Y, lams=3, folds=3, checkpoint=tmp_path)
    max(tmp_path.glob("chunk-*")).unlink()
    monkeypatch.setattr(schedule, "automatic_lams", lambda *_: np.array([3.0, 2.0, 1.0]))
    again = jr.cross_validate(X, Y, lams=3, folds=3, checkpoint=tmp_path)
    np.testing.assert_array_equal(again.lams, first.lams)
    close(again.scores, first.scores)
