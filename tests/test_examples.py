"""The scripts in examples/ show what they say."""

import re

import pytest
from support import close

from examples import (
    deblur,
    demo,
    inverse_problems,
    network_path,
    own_solver,
    sparse_mlp,
    tune_bands,
)


@pytest.mark.slow
def test_the_demo(tmp_path, capsys):
    demo.main(tmp_path / "demo.png")
    distances = re.findall(r"(\S+) after \d+ passes, converged: True", capsys.readouterr().out)
    assert len(distances) == 3
    assert max(map(float, distances)) < 1e-3
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_tuned_bands_beat_the_best_single_lambda():
    single, banded = tune_bands.main()
    assert banded < 0.8 * single


def test_the_network_drops_whole_columns():
    measured, noise, accuracy = sparse_mlp.main()
    assert 0 < measured.sum() < 30
    assert not noise.any()
    assert accuracy > 0.93


@pytest.mark.slow
def test_the_new_solver_reaches_fistas_answer(tmp_path):
    fista, spectral = own_solver.main(tmp_path / "race.png").values()
    close(spectral.params, fista.params, 1e-5)


@pytest.mark.slow
def test_total_variation_restores_the_image(tmp_path):
    errors = deblur.main(tmp_path / "image.png")
    assert errors["restored"] < errors["blurred, with noise"] / 2


@pytest.mark.slow
def test_penalties_solve_the_inverse_problems(tmp_path):
    for filled, recovered in inverse_problems.main(tmp_path / "three.png").values():
        assert recovered < filled / 4


@pytest.mark.slow
def test_cross_validation_chooses_a_sparse_network(tmp_path):
    measured, noise, accuracy = network_path.main(tmp_path / "path.png")
    assert noise.sum() < measured.sum() < 30
    assert accuracy > 0.93
