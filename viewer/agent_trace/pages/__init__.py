"""What is said about traces, built once. The screen, plain text, Markdown and HTML each draw it in their own way."""
