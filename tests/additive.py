"""Additive models, whose fits by mgcv 1.9.4 are in additive.json. Run this file to renew them."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.special

STORED = Path(__file__).with_suffix(".json")
SHOWN = 8  # rows whose linear predictors are kept
SMOOTHS = "s(a) + s(b) + s(c)"
IN_R = "s(a, bs='cr') + s(b, bs='cr') + s(c, bs='cr')"
# Our loss and formula, and then mgcv's family and formula.
CASES = {
    "gaussian": ("squared", f"{SMOOTHS} + g", "gaussian", f"{IN_R} + g"),
    "weighted": ("squared", SMOOTHS, "gaussian, weights = w", IN_R),
    "binomial": ("logistic", SMOOTHS, "binomial", IN_R),
    "poisson": ("poisson", SMOOTHS, "poisson", f"{IN_R} + offset(log(w))"),
    "gamma": ("gamma", SMOOTHS, "Gamma(link = log)", IN_R),
    "negative_binomial": ("negative_binomial", SMOOTHS, "nb()", IN_R),
    "cox": ("cox", SMOOTHS, "cox.ph, weights = event", IN_R),
    "tensor": ("squared", "te(a, b, k=[5, 6])", "gaussian", "te(a, b, k=c(5, 6))"),
    "by_level": ("poisson", "g + s(a, by=g)", "poisson", "g + s(a, by=g, bs='cr')"),
    "by_number": (
        "squared",
        "s(b) + s(a, by=w)",
        "gaussian",
        "s(b, bs='cr') + s(a, by=w, bs='cr')",
    ),
    "cyclic": ("squared", "s(a, cyclic=True, k=8)", "gaussian", "s(a, bs='cc', k=8)"),
}


def draw(name, rows=400, seed=0):
    """A table with the response y, and the true linear predictor."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"a": rng.random(rows), "b": rng.gamma(4, size=rows)})
    table["c"] = 2000 + 10 * rng.random(rows)
    table["g"] = rng.choice(["x", "y", "z"], rows)
    table["w"] = rng.uniform(0.5, 2, rows)
    z = np.sin(2 * np.pi * table["a"]) + np.log(table["b"]) - 1
    noise = rng.normal(size=rows) / (np.sqrt(table["w"]) if name == "weighted" else 1)
    draws = {
        "squared": lambda: z + noise / 2,
        "logistic": lambda: 1 * (rng.random(rows) < scipy.special.expit(z)),
        "poisson": lambda: rng.poisson(np.exp(z) * (table["w"] if name == "poisson" else 1)),
        "gamma": lambda: rng.gamma(4, np.exp(z) / 4),
        "negative_binomial": lambda: rng.poisson(rng.gamma(3, np.exp(z) / 3)),
        "cox": lambda: rng.exponential(np.exp(-z)),
    }
    table["y"] = draws[CASES[name][0]]()
    table["event"] = 1 * (rng.random(rows) < 0.8)
    return table, z.to_numpy()


def by_mgcv(name):
    table, truth = draw(name)
    _, _, family, formula = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "table.csv"))
        script = f"""
            suppressMessages(library(mgcv))
            d <- read.csv("table.csv", stringsAsFactors = TRUE)
            fit <- gam(y ~ {formula}, data = d, method = "REML", family = {family})
            p <- predict(fit, d, se.fit = TRUE)
            cat(sum(fit$edf), c(fit$sig2, 1)[1], p$se.fit[1:{SHOWN}], p$fit, sep = " ")
        """
        found = subprocess.check_output(["Rscript", "-e", script], cwd=folder, text=True)
    edf, dispersion, *numbers = map(float, found.split())
    z = np.array(numbers[SHOWN:]) - (np.log(table["w"]) if name == "poisson" else 0)
    return {
        "edf": edf,
        "dispersion": dispersion,
        "se": numbers[:SHOWN],
        "z": np.round(z[:SHOWN], 6).tolist(),
        "error": round(float(np.std(z - truth)), 6),
    }


if __name__ == "__main__":
    lines = (f'"{name}": {json.dumps(by_mgcv(name))}' for name in CASES)
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
