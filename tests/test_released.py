"""The programs, pickles and checkpoints of jaxreg 0.1.0 keep working."""

import dataclasses
import json
import operator
import pickle
import pkgutil
import shutil

import jax
import numpy as np
import pytest
from released import cases

import jaxreg as jr

INTERFACE = json.loads((cases.FOLDER / "interface.json").read_text())
OBJECTS = pickle.loads((cases.FOLDER / "objects.pickle").read_bytes())
CHECKPOINTS = pickle.loads((cases.FOLDER / "checkpoints.pickle").read_bytes())
MARK = 2.0**-100  # a residual that no solver would report


def agree(answers, recorded, tol=1e-6):
    for name, desired in recorded.items():
        actual, desired = np.asarray(answers[name]), np.asarray(desired)
        assert actual.shape == desired.shape, name
        if desired.dtype.kind == "f":
            atol = tol * np.abs(desired[np.isfinite(desired)]).max(initial=0)
            np.testing.assert_allclose(actual, desired, rtol=0, atol=atol, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, desired, err_msg=name)


@pytest.mark.parametrize("name", OBJECTS)
def test_a_pickle_loads_and_gives_the_same_answers(name):
    pickled, attributes, behaviour = OBJECTS[name]
    thing = pickle.loads(pickled)
    assert repr(thing)
    for key, value in attributes.items():
        np.testing.assert_equal(operator.attrgetter(key)(thing), value, err_msg=key)
    rebuilt = jax.tree.map(lambda leaf: leaf, thing)  # reads every field, the later ones too
    agree(cases.behaviour(name, rebuilt), behaviour)


def mark_residuals(chunk):
    with np.load(chunk) as archive:
        arrays = dict(archive)
    arrays["residual"][...] = MARK
    np.savez(chunk, **arrays)
    return arrays["residual"].size


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_half_finished_checkpoint_resumes(name, tmp_path):
    folder = shutil.copytree(cases.FOLDER / "checkpoints" / name, tmp_path / name)
    n_stored = sum(map(mark_residuals, folder.glob("chunk-*")))
    cv = cases.sweep(name, folder)
    # The recorded float32 scores are themselves 1.4e-5 from those of float64.
    agree(cases.sweep_answers(cv), CHECKPOINTS[name], 5e-5 if name == "float32" else 1e-6)
    is_stored = np.append(cv.path.residual, cv.residual) == MARK
    assert 0 < is_stored.sum() == n_stored < is_stored.size


def test_every_name_is_still_there():
    for name in INTERFACE:
        module, _, rest = name.partition(":")
        public, _, member = rest.partition(".")
        assert public in pkgutil.resolve_name(module).__all__, name
        owner = pkgutil.resolve_name(f"{module}:{public}")
        fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
        assert not member or member in [*dir(owner), *(field.name for field in fields)], name
    codes = ["CONVERGED", "MAX_STEPS", "DIVERGED", "STALLED", "NO_MINIMIZER"]
    assert [jr.Status[code] for code in codes] == [0, 1, 2, 3, 4]


def test_every_call_still_binds():
    """Positional parameters keep their places, defaults stay, and whatever is new is optional."""
    for name, released in INTERFACE.items():
        if released is None:
            continue
        now = cases.parameters(pkgutil.resolve_name(name))
        places = {parameter[0]: place for place, parameter in enumerate(now)}
        for place, (key, kind, default) in enumerate(released):
            assert key in places, (name, key)
            _, new_kind, new_default = now[places.pop(key)]
            assert new_kind == kind, (name, key)
            assert default in (None, new_default), (name, key)
            assert not kind.startswith("POSITIONAL") or now[place][0] == key, (name, key)
        for key, kind, default in (now[place] for place in places.values()):
            assert default is not None or kind.startswith("VAR"), (name, key)
