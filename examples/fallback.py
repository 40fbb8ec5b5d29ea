from spanwise import Agent, ModelError, RetryStrategy

agent = Agent(
    ["openai:gpt-5.4-mini", "anthropic:claude-haiku-4-5"],
    retry_strategy=RetryStrategy(same_model_retries=1, first_token_timeout=20),
)
try:
    print(agent.run_sync("Name a river in Portugal.").output)
except ModelError as error:
    for attempt in error.attempts:
        print(attempt.model, attempt.kind)
