"""Every public call has a numpydoc docstring, and its example runs and prints what it shows."""

import doctest
import importlib
import inspect
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import ensemble_diag as ed
from tests.optional import needs


def public_calls():
    for module in (ed, ed.ensembles, ed.plot):
        prefix = module.__name__.removeprefix("ensemble_diag").lstrip(".")
        for name in module.__all__:
            found = getattr(module, name)
            if callable(found) and not (prefix and name in ed.__all__ and found is getattr(ed, name)):
                yield f"{prefix}.{name}".lstrip("."), found
    for owner in (ed.LogitStore, ed.Recipe, ed.Ensembles, ed.Metric, ed.Pooling):
        for name, found in inspect.getmembers(owner, inspect.isroutine):
            if not name.startswith("_") and found.__module__.startswith("ensemble_diag"):
                yield f"{owner.__name__}.{name}", found


CALLS = dict(public_calls())


def check_docstring(name, call):
    text = inspect.getdoc(call)
    sections = dict(
        re.findall(r"^(\w[\w ]*)\n-+\n(.*?)(?=^\w[\w ]*\n-+\n|\Z)", text, re.MULTILINE | re.DOTALL)
    )
    listed = re.findall(
        r"^\S[^:\n]*", sections.get("Parameters", "") + sections.get("Attributes", ""), re.MULTILINE
    )
    signature = inspect.signature(call)
    parameters = {each for each in signature.parameters if each != "self" and not each.startswith("_")}
    assert not parameters - set(re.findall(r"\w+", " ".join(listed))), "These parameters are not described."
    assert "Returns" in sections or inspect.isclass(call) or signature.return_annotation in (None, "None")

    example = doctest.DocTestParser().get_doctest(text, {"ed": ed, "np": np, "pd": pd}, name, None, None)
    assert example.examples, "There is no example."
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(example).failed


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENSEMBLE_DIAG_PATH", "auto")
    yield
    plt.close("all")


@pytest.mark.parametrize("name", CALLS)
def test_a_public_call_is_documented(name):
    if name == "Recipe.to_onnx":
        needs("onnx")
    check_docstring(name, CALLS[name])


@pytest.mark.parametrize(("package", "name"), [("zoo", "collect"), ("train", "train")])
def test_a_call_that_runs_networks_is_documented(package, name):
    needs("torch")
    check_docstring(name, getattr(importlib.import_module(f"ensemble_diag.{package}"), name))
