"""Plain text, Markdown, HTML and JSON for pipes, colleagues and scripts."""
