"""Every public name is in the reference, and the examples in the docstrings print what they claim."""

import ast
import doctest
import inspect
import itertools
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import jaxnet as jn
import jaxnet.sklearn

ROOT = Path(__file__).parents[2]
GIVEN = {"jn": jn, "np": np, "jax": jax, "jnp": jnp, "optax": optax}


def docstrings(node, name):
    """Names and docstrings. They come from the source, since Python drops the one below an assignment."""
    for above, statement in itertools.pairwise([None, *node.body]):
        match above, statement:
            case None, ast.Expr(ast.Constant(str()) as text):
                yield name, text
            case ast.Assign([ast.Name(target)]) | ast.AnnAssign(ast.Name(target)), ast.Expr(
                ast.Constant(str()) as text
            ):
                yield f"{name}.{target}", text
            case _, ast.ClassDef() | ast.FunctionDef():
                yield from docstrings(statement, f"{name}.{statement.name}")


def doctests():
    for path in sorted((ROOT / "jaxnet").rglob("*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for name, text in docstrings(ast.parse(path.read_text("utf-8")), module):
            if ">>>" in text.value:
                yield doctest.DocTestParser().get_doctest(text.value, GIVEN, name, str(path), text.lineno - 1)


def public_names(module, prefix):
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            yield from public_names(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value


DOCTESTS = list(doctests())
PUBLIC = dict([*public_names(jn, "jaxnet"), *public_names(jaxnet.sklearn, "jaxnet.sklearn")])


def test_every_public_name_is_in_the_reference_once():
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs" / "reference").glob("*.md"))
    listed = re.findall(r"^::: (\S+)$(?!\n.*members: false)", pages, re.MULTILINE)
    assert sorted(listed) == sorted(PUBLIC)


def test_every_public_name_has_an_example():
    places = (example.name.rpartition(".") for example in DOCTESTS)
    shown = [getattr(sys.modules.get(module), name, None) for module, _, name in places]
    lacking = [name for name, value in PUBLIC.items() if not any(value is one for one in shown)]
    assert not lacking, ", ".join(lacking)


@pytest.mark.slow
@pytest.mark.parametrize("example", DOCTESTS, ids=lambda example: example.name)
def test_example_prints_what_it_claims(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    failed, _ = runner.run(example, out=report.append)
    plt.close("all")
    if failed:
        pytest.fail("".join(report), pytrace=False)
