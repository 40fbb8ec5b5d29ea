"""An agent as another's tool."""

from collections.abc import Callable
from typing import Any

from spanwise.core.lifecycle import execute
from spanwise.core.run import Run, Scope, current_scope
from spanwise.core.spec import Options, Spec
from spanwise.errors import ToolError
from spanwise.items import InputText
from spanwise.tools import RunContext, Tool
from spanwise.tools.callee import Paused
from spanwise.tools.results import to_text


def sub_agent_tool(agent: Any, make_spec: Callable[[Scope], Spec], **options: Any) -> Tool:
    """`options` are those of `Tool`."""

    async def delegate(input: str, ctx: RunContext[Any]) -> Any:
        """
        Args:
            input: The task, with everything needed to do it. The agent sees nothing else.
        """
        scope = current_scope.get()
        if scope is None or scope.call is None:
            raise TypeError(f"Only an agent can call the tool {tool.name}. Call the sub-agent's run method instead.")
        is_resumed = ctx.tool_use_id in scope.run.record.histories
        if not is_resumed and not input.strip():
            raise ToolError("The input is empty. Say what the agent should do.")
        # A sub-agent that is resumed has its rows in the record, and ignores the input.
        chosen = Options(deps=ctx.deps, approvals=scope.run.options.approvals if is_resumed else {})
        result = await execute(Run(make_spec(scope), chosen, [InputText(input)], key=ctx.tool_use_id))
        if result.finish_reason == "approval":
            return Paused()
        if result.finish_reason == "length":
            return f"{result.output_text}\n(This answer was cut off at the token limit.)"
        return result.output

    async def delegate_value(input: Any, ctx: RunContext[Any]) -> Any:
        return await delegate(to_text(input), ctx)

    # Idempotent, because invoking it again goes on from its recorded rows.
    tool = Tool(execute=delegate if options["parameters"] is None else delegate_value, idempotent=True, **options)
    tool.agent, tool.deps_type, tool.is_part_of_the_loop = agent, agent.deps_type, True
    return tool
