"""An editor can show every public function's inputs and options, and mypy catches a mistake in them."""

import inspect
import re
import typing

import pytest

import torch_corrmetrics as tcm
from tests.common.helpers import CASES
from tests.processes import run_python
from torch_corrmetrics import functional as F

FUNCTIONS = {f"F.{name}": getattr(F, name) for name in F.__all__} | {"tcm.load_indices": tcm.load_indices}
CLASSES = {f"tcm.{case.metric.__name__}": case.metric for case in CASES}


def get_keyword_types(function):
    """Return the type of each keyword, including those within `**options`."""
    hints = typing.get_type_hints(function)
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            (typed_dict,) = typing.get_args(hints.pop(name))
            hints |= typing.get_type_hints(typed_dict)
    return {name: hint for name, hint in hints.items() if name != "return"}


def get_literal_values(hint):
    if isinstance(hint, typing.TypeAliasType):
        return get_literal_values(hint.__value__)
    if typing.get_origin(hint) is typing.Literal:  # a `type` alias within it is not flattened
        values = typing.get_args(hint)
        return [choice for value in values for choice in get_literal_values(value) or [value]]
    is_union = typing.get_origin(hint) in (typing.Union, type(int | str))
    return [choice for member in typing.get_args(hint) for choice in get_literal_values(member)] if is_union else []


def generate_calls(name, target):
    """Yield the source of calls of `target`, each with whether mypy must reject it."""
    parameters = inspect.signature(target).parameters.values()
    required = [
        parameter
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
    ]
    start = f"{name}(" + "".join(
        f"{parameter.name}=x, " if parameter.kind == parameter.KEYWORD_ONLY else "x, " for parameter in required
    )
    yield start + ")", False
    yield start + "bakend=x)", True
    for option, hint in get_keyword_types(target.__init__ if inspect.isclass(target) else target).items():
        if option not in [parameter.name for parameter in required] and (choices := get_literal_values(hint)):
            yield f"{start}{option}={choices[0]!r})", False
            if str not in typing.get_args(hint):  # SciPy's distances are not listed
                yield f"{start}{option}='no such choice')", True


def test_mypy_catches_a_misspelled_option_and_a_wrong_choice(tmp_path):
    pytest.importorskip("mypy")
    calls = [call for name, target in (FUNCTIONS | CLASSES).items() for call in generate_calls(name, target)]
    header = ["import typing", "import torch_corrmetrics as tcm", "import torch_corrmetrics.functional as F"]
    lines = [*header, "x: typing.Any", *(code for code, _ in calls)]
    (script := tmp_path / "user.py").write_text("\n".join(lines))
    output = run_python("-c", f"from mypy import api; print(api.run([{str(script)!r}])[0])")
    flagged = {lines[int(number) - 1] for number in re.findall(r"user\.py:(\d+): error", output)}
    assert flagged == {code for code, is_mistake in calls if is_mistake}
    assert len(flagged) > 3 * len(FUNCTIONS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_typed_choices_and_a_docstring(name):
    function = FUNCTIONS[name]
    free_text = [option for option, hint in get_keyword_types(function).items() if hint in (str, str | None)]
    assert set(free_text) <= {"key", "prefix", "postfix"}
    assert "Args:" in function.__doc__
    assert "Returns:" in function.__doc__


@pytest.mark.parametrize("case", CASES, ids=str)
def test_inputs_are_in_the_signatures(case):
    for function in (case.function, case.metric.update):
        assert set(case.batch()) | {"index"} <= set(get_keyword_types(function))
        if not case.metric.__name__.endswith("Evaluator"):  # which takes every input of its family
            assert set(case.batch()) <= set(inspect.signature(function).parameters)
