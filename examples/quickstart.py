from spanwise import Agent, configure_tracing

configure_tracing(capture_content=True)


def divide(left: float, right: float) -> float:
    """Divide two numbers."""
    return left / right


agent = Agent("openai:gpt-5.4-mini", name="calculator", tools=[divide])
print(agent.run_sync("What is 144 divided by 12?").output)
