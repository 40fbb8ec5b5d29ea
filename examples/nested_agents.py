from spanwise import Agent, Budget, configure_tracing

configure_tracing(capture_content=True)

researcher = Agent("openai:gpt-5.4-mini", name="researcher", description="Answers one factual question.")
writer = Agent(
    "openai:gpt-5.4-mini",
    name="writer",
    instructions="Write a short answer. Ask the researcher for each fact.",
    tools=[researcher.as_tool()],
)
result = writer.run_sync("Compare the Tagus and the Douro.", budget=Budget(cost=0.05))
print(result.output)
print(f"${result.usage.cost:.4f} in all. See it with: agent-trace --trace {result.trace_id}")
