from spanwise import Agent
from spanwise.testing import ScriptedModel
from tests.support.checks import assert_sendable


async def use(tools, *calls, **options):
    """The result items that the model gets back for one turn of calls."""
    model = ScriptedModel([list(calls), "Done."])
    result = await Agent(model, tools=tools).run("Go.", **options)
    assert_sendable(result.history)
    return [item for item in model.requests[-1].messages if item.type.startswith("tool_result")]


async def pauses(tools, *calls, **options):
    result = await Agent(ScriptedModel([list(calls), "Done."]), tools=tools).run("Go.", **options)
    return result.finish_reason == "approval"


class Echoes:
    """A toolset whose one tool returns its arguments."""

    def __init__(self, definition):
        self.definition, self.calls = definition, []

    async def open(self):
        pass

    async def close(self):
        pass

    async def list_tools(self):
        return [self.definition]

    async def call_tool(self, name, arguments):
        self.calls.append(arguments)
        return arguments
