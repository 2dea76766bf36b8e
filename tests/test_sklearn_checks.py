"""scikit-learn's own checks of the estimators."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxreg.sklearn as models

# The checks' data is tiny and odd, and they pass over the warnings that it gives.
pytestmark = pytest.mark.filterwarnings("ignore")

BRIEF = {  # as in scikit-learn's own run of the checks
    "ElasticNetCV": {"cv": 3},
    "LassoCV": {"cv": 3},
    "LogisticRegressionCV": {"cv": 3, "alphas": [1.0, 0.1]},
    "SGDRegressor": {"max_iter": 20},
    "SGDClassifier": {"max_iter": 20},
    "Perceptron": {"max_iter": 20},
}
STOCHASTIC = "one update with weight 2 is not two updates"
# scikit-learn expects its own estimators to fail the same checks, for the same reasons.
NOT_AS_REPEATS = {
    "SGDRegressor": STOCHASTIC,
    "SGDClassifier": STOCHASTIC,
    "Perceptron": STOCHASTIC,
    "SVC": "gamma='scale' counts rows rather than weights",
    "SVR": "gamma='scale' counts rows rather than weights",
}


def expected_failures(model):
    reason = NOT_AS_REPEATS.get(type(model).__name__)
    kinds = ("dense", "sparse") if reason else ()
    return {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in kinds}


@parametrize_with_checks(
    [getattr(models, name)(**BRIEF.get(name, {})) for name in models.__all__],
    expected_failed_checks=expected_failures,
)
def test_check(estimator, check):
    check(estimator)
