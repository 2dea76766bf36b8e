"""Check the jaxreg that Python imports: ``check_core.py all``, ``none``, or one variant's name.

It must hold just those builds of the core, fit correctly, and warn once if it has none.
"""

import importlib.util
import platform
import sys
import warnings

import numpy as np

import jaxreg as jr

VARIANTS = ["baseline", "avx2", "avx512"]


def main(wanted: str) -> None:
    every = VARIANTS if platform.machine() == "x86_64" else ["baseline"]  # Windows says AMD64
    expected = {"all": every, "none": []}.get(wanted, [wanted])
    built = [name for name in VARIANTS if importlib.util.find_spec(f"jaxreg._native._{name}")]
    assert built == expected, f"{jr.__file__} has the cores {built}, not {expected}"

    # On orthogonal columns of mean square 1, the lasso shrinks each coefficient by λ.
    X = np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for lam in (0.5, 2):
            fit = jr.fit(X, X @ [3, 1], penalty=lam * jr.l1())
            np.testing.assert_allclose(fit.coef, [3 - lam, max(1 - lam, 0)], atol=1e-8)
    messages = [str(warning.message) for warning in caught]
    if built:
        assert not messages, messages
        assert any(f"jaxreg._native._{name}" in sys.modules for name in built), "no core was used"
    else:
        assert len(messages) == 1, messages
        assert "compiled core is missing" in messages[0], messages
    print(f"{jr.__file__} fits, with the cores {built}")


if __name__ == "__main__":
    main(sys.argv[1])
