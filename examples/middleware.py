from spanwise import Agent, Compactor, Context, Conversation, DiskStore, Middleware, Transcript
from spanwise.models import ModelResponse


class PrintTokens(Middleware):
    def after_model(self, ctx: Context, response: ModelResponse) -> None:
        print(f"turn {ctx.turn}: {response.usage.total_tokens} tokens")


store = DiskStore("agent-data")
agent = Agent("openai:gpt-5.4-mini", middleware=[Conversation(store), Compactor(), Transcript(store), PrintTokens()])
agent.run_sync("My favourite river is the Douro.", conversation_id="demo")
print(agent.run_sync("Which river do I like?", conversation_id="demo").output)
