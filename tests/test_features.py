import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import PolynomialFeatures
from support import close

from jaxreg.features import Legendre, Polynomial


def test_monomials_and_names_match_scikit_learn_and_integers_do_not_overflow():
    X = pd.DataFrame(np.arange(100, 112, dtype=np.uint8).reshape(4, 3), columns=list("abc"))
    ours, theirs = Polynomial(3), PolynomialFeatures(3, include_bias=False)
    close(ours.fit_transform(X), theirs.fit_transform(X.astype(float)), 1e-15)
    assert list(ours.names) == list(theirs.get_feature_names_out())
    assert Polynomial(2, interactions=False).fit(X).names == ("a", "b", "c", "a^2", "b^2", "c^2")


def test_legendre_features_use_the_training_range():
    train, new = np.array([2.0, 3, 6]), np.array([0.0, 5, 7])
    wanted = np.polynomial.legendre.legvander((new - 4) / 2, 6)[:, 1:]
    close(Legendre(6).fit(train).transform(new), wanted, 1e-14)
    assert np.isfinite(Legendre(2).fit_transform(np.ones((3, 2)))).all()


def test_bad_input():
    X = pd.DataFrame({"a": [1, 2], "b": [3, 4]})
    with pytest.raises(ValueError, match="'b', 'a'"):
        Legendre(2).fit(X).transform(X[["b", "a"]])
    with pytest.raises(ValueError, match="call fit"):
        Legendre(2).transform(X)
    with pytest.raises(ValueError, match="over the limit"):
        Polynomial(10).fit(np.ones((1, 100)))
