"""The only code that uses litellm."""
