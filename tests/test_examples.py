"""The scripts in examples/ show what they say."""

import re

from examples import demo, sparse_mlp, tune_bands


def test_the_demo(tmp_path, capsys):
    demo.main(tmp_path / "demo.png")
    distances = re.findall(r"(\S+) after \d+ passes, converged: True", capsys.readouterr().out)
    assert len(distances) == 3
    assert max(map(float, distances)) < 1e-3
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_tuned_bands_beat_the_best_single_lambda():
    single, banded = tune_bands.main()
    assert banded < 0.8 * single


def test_the_network_drops_whole_columns():
    measured, noise, accuracy = sparse_mlp.main()
    assert 0 < measured.sum() < 30
    assert not noise.any()
    assert accuracy > 0.93
