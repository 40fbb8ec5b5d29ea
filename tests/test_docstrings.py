"""Hovering over a public name says how to call it."""

import importlib
import inspect
import typing

import spanwise


def test_every_public_name_has_a_docstring():
    packages = ["agent_trace", "spanwise"]
    packages += [
        f"spanwise.{name}" for name in ("evals", "models", "service", "stores", "temporal", "testing", "tracing")
    ]
    exported = [
        getattr(package, name) for package in map(importlib.import_module, packages) for name in package.__all__
    ]
    classes = [each for each in (*exported, *typing.get_args(spanwise.Event)) if inspect.isclass(each)]
    # A dataclass with no docstring is given its signature as one.
    bare = [each.__name__ for each in classes if not each.__doc__ or each.__doc__.startswith(f"{each.__name__}(")]
    members = [getattr(each, name, None) for each in classes for name in vars(each) if not name.startswith("_")]
    functions = [getattr(each, "fget", each) for each in (*exported, *members)]
    bare += [each.__qualname__ for each in functions if inspect.isfunction(each) and not inspect.getdoc(each)]
    assert len(classes) > 80 and bare == []
