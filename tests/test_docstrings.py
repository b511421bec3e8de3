"""Every public class is documented, and everything that an extension needs is public."""

import inspect
import re
import typing
from dataclasses import is_dataclass
from functools import reduce

import pytest

import sklt

from .helpers.estimators import ROOT

MODULES = [sklt, *(m for name in dir(sklt) if inspect.ismodule(m := getattr(sklt, name)))]
CLASSES = {
    member
    for module in MODULES
    for member in (getattr(module, name) for name in module.__all__)
    if inspect.isclass(member) and member.__module__.startswith("sklt.")
}
parametrize_classes = pytest.mark.parametrize(
    "cls", sorted(CLASSES, key=str), ids=lambda cls: cls.__name__
)

PARAMETER = re.compile(r"^(\w[\w, ]*) : (.+)\n    \S", re.MULTILINE)
CITATION = re.compile(r"\bet al\b|[A-Z]\w+ (19|20)\d\d\)")
HOOK_ROW = re.compile(r"^\| `(\w+\.\w+)` \|(.*)\|.*\|$", re.MULTILINE)


def parse_sections(cls):
    """Return the class's own docstring by numpydoc heading; "" is the summary."""
    parts = re.split(r"\n\n(\w[\w ]*)\n-{3,}\n", inspect.cleandoc(cls.__doc__ or ""))
    return dict(zip(["", *parts[1::2]], parts[::2]))


@parametrize_classes
def test_parameters_document_type_description_and_default(cls):
    documented = {
        name: type_description
        for names, type_description in PARAMETER.findall(parse_sections(cls).get("Parameters", ""))
        for name in names.split(", ")
    }
    parameters = inspect.signature(cls).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    assert documented.keys() == {p.name for p in named}
    for p in named:
        type_description = documented[p.name].replace('"', "'")
        assert ("default=" in type_description) == (p.default is not p.empty), p.name
        if isinstance(p.default, str | int | float | tuple | None):
            assert f"default={p.default!r}" in type_description, p.name


@parametrize_classes
def test_docstring_has_runnable_example(cls):
    example = parse_sections(cls).get("Examples", "")
    assert re.search(r"^>>> (?!import |from )(?!.*\+SKIP)", example, re.MULTILINE)


@parametrize_classes
def test_citations_are_in_references_section(cls):
    text = parse_sections(cls)
    if "References" in text or CITATION.search(cls.__doc__):
        for reference in text["References"].split("\n\n"):
            assert re.search(r'(".+"|doi:).*\b(19|20)\d\d\b', reference, re.DOTALL)


def iter_sklt_types(hint):
    if isinstance(hint, typing.TypeAliasType):
        hint = hint.__value__
    if inspect.isclass(hint) and hint.__module__.startswith("sklt."):
        yield hint
    for part in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from iter_sklt_types(part)


def test_documented_hooks_use_public_types():
    rows = HOOK_ROW.findall((ROOT / "docs" / "extending.md").read_text("utf-8"))
    assert rows
    pending = [
        getattr(reduce(getattr, base.split("."), sklt), hook)
        for base, hooks in rows
        for hook in re.findall(r"`(\w+)", hooks)
    ]
    seen = set()
    while pending:
        for hint in typing.get_type_hints(pending.pop()).values():
            found = set(iter_sklt_types(hint)) - seen
            seen |= found
            pending += filter(is_dataclass, found)
    assert seen and seen <= CLASSES
