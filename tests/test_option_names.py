"""A message names an option through `_messages.option`, so that a command can show it as its flag."""

import ast
import re
from pathlib import Path

import pytest

import ensemble_diag as ed
from ensemble_diag.cli import program
from ensemble_diag.cli.output import ErrorPrinter

PACKAGE = Path(ed.__file__).parent
# The helper itself; text for a command alone, or for Python alone; and the report, which is read by both.
EXEMPT = ("_messages.py", "cli/", "plot/", "reporting/")
OPTION = re.compile(r"(?<![^\s(`])(\w+)=(?!=)")
CODE = re.compile(r"\w\([^()]*\)")  # a call that is shown whole, such as np.savez(file, labels=...)
CALL = re.compile(r"\badd or add_files\b|\bstore\.(?:save|models|train_counts)\b|\bsample\(store")


@pytest.fixture(scope="module")
def complaints():
    return ErrorPrinter(program())


def is_for_python(node):
    """The argument `python` of `advice_for`, or a variable of that name that is made for it."""
    if isinstance(node, ast.Assign):
        return [ast.unparse(target) for target in node.targets] == ["python"]
    return isinstance(node, ast.keyword) and node.arg == "python"


def literals(node):
    """All but docstrings and the text for Python's users. A message may be built far from its `raise`."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if not is_docstring and not is_for_python(node):
        for child in ast.iter_child_nodes(node):
            yield from literals(child)


def spelled_out(source, complaints):
    for text in literals(ast.parse(source)):
        yield from (
            (text.lineno, f"{name}=")
            for name in OPTION.findall(CODE.sub("", text.value))
            if complaints.as_flag(name, ...)
        )
        yield from ((text.lineno, call) for call in CALL.findall(text.value))


def test_no_message_spells_an_option_that_has_a_flag(complaints):
    files = {path.relative_to(PACKAGE).as_posix(): path for path in sorted(PACKAGE.rglob("*.py"))}
    assert [
        f"{name}:{line}: {text}"
        for name, path in files.items()
        if not name.startswith(EXEMPT)
        for line, text in spelled_out(path.read_text(), complaints)
    ] == []


def test_the_guard_finds_what_it_should(complaints):
    source = """
"A docstring may say per=."
raise ValueError(f"{count} is no n_jobs=. Nor is client=.")
warn("Pass kind='probs', or see store.models, or f(x, kind=...).")
warn(advice_for(python="Pass kind=.", command="Pass --kind.") + option("per"))
"""
    assert list(spelled_out(source, complaints)) == [(3, "n_jobs="), (4, "kind="), (4, "store.models")]


def test_a_users_own_text_is_printed_as_it_is(complaints, capsys):
    complaints.error(ValueError("The metric raised: got kind=3 from store.models"))
    assert capsys.readouterr().err == "Error: The metric raised: got kind=3 from store.models\n"
