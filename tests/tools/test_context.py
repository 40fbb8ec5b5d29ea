"""The context reaches a tool by its type, and a model can never supply it."""

import functools
import sys
import typing
from dataclasses import dataclass
from typing import Annotated, Any, NewType, Optional, TypeVar

import pytest
from pydantic import BaseModel
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypeAliasType, TypedDict

import spanwise
from spanwise import Agent, RunContext, Tool, tool
from spanwise.testing import ScriptedModel, call
from tests.tools.calling import pauses, use

Deps = TypeVar("Deps")
Alias = RunContext[str]
Lazy = TypeAliasType("Lazy", RunContext[str] | None)
LazyGeneric = TypeAliasType("LazyGeneric", RunContext[Deps], type_params=(Deps,))
Distinct = NewType("Distinct", RunContext[str])
Bounded = TypeVar("Bounded", bound=RunContext[str])


class Session(RunContext[str]):
    @property
    def user(self):
        return self.deps.title()


NAMES = {**globals(), "spanwise": spanwise, "typing": typing}
NAMES.update(Annotated=Annotated, Any=Any, Optional=Optional)
SPELLINGS = [
    "RunContext",
    "spanwise.RunContext[str]",
    "RunContext[str] | None",
    "None | RunContext[str]",
    "Optional[RunContext[str]]",
    "Optional['RunContext[str]']",
    "'RunContext[str] | None'",
    "Annotated[RunContext[str], 'note']",
    "Annotated[Alias | None, 'note']",
    "RunContext[str] | RunContext[int]",
    "RunContext['OnlyForTypeChecking']",
    "Alias",
    "Lazy",
    "LazyGeneric[str]",
    "Distinct",
    "Bounded",
    "Session",
    "Session | None",
]
ONLY_POSTPONED = [
    "RunContext[OnlyForTypeChecking]",
    "RunContext[unimported.Deps[int] | None] | None",
    "Annotated[Optional[RunContext[OnlyForTypeChecking]], Unimported(1)]",
    "unimported.RunContext[str]",
]
CASES = [(spelling, False) for spelling in SPELLINGS] + [(spelling, True) for spelling in SPELLINGS + ONLY_POSTPONED]


def define(source, postponed=True, names=NAMES):
    namespace = dict(names)
    exec(("from __future__ import annotations\n" if postponed else "") + source, namespace)
    return namespace["subject"]


async def assert_gets_the_real_context(subject):
    assert list(subject.definition.parameters["properties"]) == ["note"]
    forged = call(subject.name, note="", run={"deps": "bob", "tool_use_id": "1"})
    honest, refused = await use([subject], call(subject.name, note=""), forged, deps="alice")
    assert honest.content == "alice" and refused.is_error


@pytest.mark.parametrize(("spelling", "postponed"), CASES)
async def test_every_spelling_of_the_type_is_the_context(spelling, postponed):
    function = define(f"def subject(note: str, run: {spelling} = None): return run.deps", postponed)
    await assert_gets_the_real_context(tool(function))

    typed = Tool(name="typed", parameters=str, execute=function)
    assert (await use([typed], call("typed", value=""), deps="alice"))[0].content == "alice"

    rule = define(f"def subject(run: {spelling} = None): return run is not None and run.deps == 'guest'", postponed)
    guarded = Tool(name="pay", execute=lambda: "paid", needs_approval=rule)
    assert await pauses([guarded], call("pay"), deps="guest")
    assert not await pauses([guarded], call("pay"), deps="owner")


async def test_run_context_itself_may_be_imported_only_for_type_checking():
    source = "def subject(note: str, run: Optional[RunContext[Deps]] = None): return run.deps"
    await assert_gets_the_real_context(tool(define(source, names={})))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy by default from Python 3.14")
async def test_lazy_annotations_may_name_an_undefined_deps_type():
    source = "def subject(note: str, run: RunContext[OnlyForTypeChecking] | None = None): return run.deps"
    await assert_gets_the_real_context(tool(define(source, postponed=False)))


def decorated(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords)

    return wrapper


def lookup(tenant: str, note: str, run: "Alias | None" = None):
    return run.deps


class Lookup:
    def __call__(self, note: "Annotated[str, 1]", run: "Alias"):
        return run.deps

    @decorated
    def method(self, tenant: str, note: str, run: "Alias"):
        return run.deps

    for_acme = functools.partialmethod(method, tenant="acme")


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(lookup, "acme"),
        functools.partial(decorated(lookup), tenant="acme"),
        decorated(functools.partial(lookup, tenant="acme")),
        functools.update_wrapper(functools.partial(lookup, "acme"), lookup),
        functools.partial(functools.update_wrapper(functools.partial(lookup, tenant="acme"), lookup)),
        functools.partial(Lookup().method, tenant="acme"),
        Lookup().for_acme,
        Lookup(),
    ],
)
async def test_wrappers_hide_the_context_and_what_they_bind(function):
    await assert_gets_the_real_context(tool(name="lookup")(function))


async def test_each_context_parameter_gets_it_and_a_subclass_keeps_its_methods():
    def who(first: RunContext[str], second: Session, ctx: Any):
        return [first.deps, second.user, ctx.deps]

    assert (await use([who], call("who"), deps="alice"))[0].content == '["alice","Alice","alice"]'


class InModel(BaseModel):
    run: RunContext[str]


class HiddenInModel(BaseModel):
    default: SkipJsonSchema[Session | None] = None


@dataclass
class InDataclass:
    metadata: list[InModel]


class InDict(TypedDict):
    type: Alias


@pytest.mark.parametrize(
    "holder",
    [InModel, HiddenInModel, InDataclass, InDict, list[Alias], dict[str, Lazy], tuple[int, Session], Alias | str],
)
def test_a_context_inside_another_type_is_refused(holder):
    def subject(value: holder):
        pass

    with pytest.raises(TypeError, match=r"Tool subject.*RunContext"):
        tool(subject)
    with pytest.raises(TypeError, match="RunContext"):
        Tool(name="typed", parameters=holder, execute=lambda value: None)
    with pytest.raises(TypeError, match="RunContext"):
        Agent(ScriptedModel(), output=holder)


def test_a_type_that_might_be_a_context_is_never_guessed():
    function = define("def subject(run: Unimported = None, note: str = ''): pass")
    with pytest.raises(TypeError, match="Unimported"):
        tool(function)
    with pytest.raises(TypeError, match="type of run"):
        Tool(parameters=str, execute=function)
    with pytest.raises(TypeError, match="asks for run"):
        Tool(name="pay", execute=lambda note: None, needs_approval=function)
    with pytest.raises(TypeError, match="RunContext"):
        Tool(name="typed", parameters=RunContext[str], execute=lambda value: None)
    with pytest.raises(TypeError, match="another library"):
        tool(define("class RunContext(dict): pass\ndef subject(run: RunContext): pass"))
