"""The one loop, and the record that it keeps. docs/architecture.md says who may write what."""
