"""scikit-learn's linear models and SVMs, solved by jaxreg. It needs the ``sklearn`` extra.

Parameters and fitted attributes are scikit-learn's; the manual lists every difference.

>>> from jaxreg.sklearn import Lasso
>>> Lasso(alpha=0.5).fit(X, y).coef_.nonzero()
(array([2, 3, 6, 8]),)
"""

from jaxreg.sklearn._elastic_net import ElasticNet, ElasticNetCV, Lasso, LassoCV
from jaxreg.sklearn._glm import (
    GammaRegressor,
    PoissonRegressor,
    QuantileRegressor,
    TweedieRegressor,
)
from jaxreg.sklearn._logistic import LogisticRegression, LogisticRegressionCV
from jaxreg.sklearn._regularized import RegularizedClassifier, RegularizedRegressor
from jaxreg.sklearn._ridge import LinearRegression, Ridge, RidgeCV
from jaxreg.sklearn._sgd import Perceptron, SGDClassifier, SGDRegressor
from jaxreg.sklearn._svm import SVC, SVR, LinearSVC, LinearSVR

__all__ = [
    "SVC",
    "SVR",
    "ElasticNet",
    "ElasticNetCV",
    "GammaRegressor",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "LinearSVC",
    "LinearSVR",
    "LogisticRegression",
    "LogisticRegressionCV",
    "Perceptron",
    "PoissonRegressor",
    "QuantileRegressor",
    "RegularizedClassifier",
    "RegularizedRegressor",
    "Ridge",
    "RidgeCV",
    "SGDClassifier",
    "SGDRegressor",
    "TweedieRegressor",
]
