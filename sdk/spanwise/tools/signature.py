"""Reads a function's signature: which parameters get the run's context, and which a model may fill in."""

import builtins
import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, ForwardRef, NewType, TypeVar, Union, get_args, get_origin

from spanwise.tools.context import RunContext

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # The default format raises on a name that is imported only for type checking.
    _read_signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _read_signature = inspect.signature


class Signature:
    """The parameters of a tool's function or of an approval rule. `owner` names it in errors."""

    def __init__(self, function: Callable[..., Any], owner: str) -> None:
        layers = list(layers_of(function))
        if any(inspect.isgeneratorfunction(one) or inspect.isasyncgenfunction(one) for one in layers[:2]):
            raise TypeError(f"{owner} is a generator. It must return its result.")
        self.owner = owner
        self._namespace = _namespace(layers[-1])
        # The parameters that get the context, each with the class that it asks for.
        self.contexts: dict[str, type] = {}
        # The type argument of the context, if it is written plainly and is defined at run time.
        self.deps_type: Any = None
        # The other named parameters.
        self.visible: list[inspect.Parameter] = []
        # Those of `visible` whose type is not defined at run time, so that it might be a context.
        self.unresolved: set[str] = set()
        # What a partial has bound is the application's choice, not the model's.
        self.bound = {name for layer in layers if isinstance(layer, partial) for name in layer.keywords}
        self.takes_any_keyword = False
        if isinstance(function, partial):
            # A plain copy: after update_wrapper, `inspect` would report the bound parameters too.
            function = partial(function.func, *function.args, **function.keywords)
        for parameter in _read_signature(function).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                self.takes_any_keyword = True
            elif parameter.name == "self":
                raise TypeError(f"{owner} is a method. Leave it undecorated, and take it from an instance.")
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise TypeError(f"{owner}: {parameter.name} cannot be passed by name. Use named parameters.")
            elif parameter.name not in self.bound:
                self._add(parameter)

    def _add(self, parameter: inspect.Parameter) -> None:
        try:
            classes = [one for one in _alternatives(parameter.annotation, self._namespace) if one is not NoneType]
        except NameError:
            classes = [_Undefined]
        contexts = [one for one in classes if isinstance(one, type) and issubclass(one, RunContext)]
        untyped = all(one in (parameter.empty, Any, _Undefined) for one in classes)
        if contexts and len(contexts) == len(classes):
            self.contexts[parameter.name] = contexts[0]
            self.deps_type = self._deps_type_in(parameter.annotation)
        elif contexts:
            raise TypeError(f"{self.owner}: {parameter.name} is either a RunContext or an argument, not both.")
        elif any(getattr(one, "__name__", "") == "RunContext" for one in classes):
            raise TypeError(f"{self.owner}: {parameter.name} has another library's RunContext. Use spanwise's.")
        elif parameter.name == "ctx" and untyped:
            self.contexts["ctx"] = RunContext
        else:
            self.visible.append(parameter)
            if _Undefined in classes:
                self.unresolved.add(parameter.name)

    def _deps_type_in(self, annotation: Any) -> Any:
        try:
            written = eval(annotation, dict(self._namespace)) if isinstance(annotation, str) else annotation
        except (NameError, AttributeError, TypeError):
            return None
        return get_args(written)[0] if get_origin(written) is RunContext else None

    def types(self) -> dict[str, Any]:
        """The type of each visible parameter."""
        written = {one.name: Any if one.annotation is one.empty else one.annotation for one in self.visible}
        try:
            return typing.get_type_hints(SimpleNamespace(__annotations__=written), self._namespace, include_extras=True)
        except NameError as error:
            raise TypeError(f"{self.owner}: parameter types must be defined at module level: {error}.") from None

    def value_parameter(self) -> str:
        """The name of the parameter that takes the value, when a tool's `parameters` is a type."""
        others = self.visible[1:]
        if not self.visible or any(one.default is one.empty for one in others):
            raise TypeError(f"{self.owner}: execute must take one argument, of the type given as parameters.")
        if others and self.unresolved:
            raise TypeError(f"{self.owner}: the type of {min(self.unresolved)} must be defined at module level.")
        return self.visible[0].name

    def context_keywords(self, context: RunContext[Any]) -> dict[str, Any]:
        return {name: _as_instance_of(wanted, context) for name, wanted in self.contexts.items()}


def _as_instance_of(wanted: type, context: RunContext[Any]) -> Any:
    if isinstance(context, wanted):
        return context
    # The tool asks for a subclass. Its instance shares the context's attributes, so that it sees `cancelled` change.
    view: Any = object.__new__(wanted)
    view.__dict__ = context.__dict__
    return view


def layers_of(function: Any) -> Iterator[Any]:
    """A callable and all that it wraps, down to the function or class in which the parameters are written."""
    yield function
    if isinstance(function, partial):
        yield from layers_of(function.func)
    elif inspect.ismethod(function):
        yield from layers_of(function.__func__)
    elif hasattr(function, "__wrapped__"):
        yield from layers_of(function.__wrapped__)
    elif not inspect.isclass(function) and inspect.isfunction(type(function).__call__):
        yield from layers_of(type(function).__call__)


def _namespace(function: Any) -> dict[str, Any]:
    if hasattr(function, "__globals__"):
        return typing.cast(dict[str, Any], function.__globals__)
    return getattr(sys.modules.get(getattr(function, "__module__", "")), "__dict__", {})


def name_of(function: Callable[..., Any]) -> str | None:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return None if name == "<lambda>" else name


def docstring_of(function: Callable[..., Any]) -> str:
    for layer in layers_of(function):
        # A partial inherits the docstring of the class `partial`.
        if (not isinstance(layer, partial) or "__doc__" in vars(layer)) and (text := inspect.getdoc(layer)):
            return text
    return ""


class _AnyUse(type):
    """Lets `_Undefined` be used as a module (`name.Type`) or a generic type (`name[int]`) in an annotation."""

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return RunContext if name == "RunContext" else cls

    def __getitem__(cls, arguments: object) -> type:
        return cls


class _Undefined(metaclass=_AnyUse):
    """Stands for a name that an annotation uses, but that is imported only for type checking."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        """It may be called, as `Field` is in `Annotated[int, Field(gt=0)]`."""


class _LenientNames(dict[str, Any]):
    """The names for evaluating an annotation. It has every name, so that an unknown one raises no NameError."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace

    def __missing__(self, name: str) -> Any:
        if name in self._namespace:
            return self._namespace[name]
        if name == "RunContext":
            return RunContext
        # Optional and Annotated may be imported only for type checking as well.
        return getattr(builtins, name, getattr(typing, name, _Undefined))


def _alternatives(annotation: Any, namespace: dict[str, Any]) -> list[Any]:
    """The classes that a value of this type may have. Type arguments, such as the deps type, are not looked at."""
    origin = get_origin(annotation) or annotation
    if isinstance(annotation, str):
        inner = [eval(annotation, {}, _LenientNames(namespace))]
    elif isinstance(annotation, ForwardRef):
        inner = [annotation.__forward_arg__]
    elif origin is Annotated:
        inner = [get_args(annotation)[0]]
    elif origin is Union or origin is UnionType:
        inner = list(get_args(annotation))
    elif isinstance(annotation, NewType):
        inner = [annotation.__supertype__]
    elif isinstance(annotation, TypeVar) and annotation.__bound__:
        inner = [annotation.__bound__]
    elif type(origin).__name__ == "TypeAliasType":  # From typing or typing_extensions.
        inner, namespace = [origin.__value__], _namespace(origin)
    else:
        return [origin]
    return [found for one in inner for found in _alternatives(one, namespace)]
