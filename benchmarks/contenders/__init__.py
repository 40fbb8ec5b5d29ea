"""One module for each SDK. A peer's route is the name of a wire format."""

MODELS = {
    "chat": "gpt-4.1-mini",
    "responses": "gpt-4.1-mini",
    "anthropic": "claude-haiku-4-5",
    "gemini": "gemini-2.5-flash",
}
