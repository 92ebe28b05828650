"""A teacher on an OpenAI-compatible server, which answers requests and writes new ones."""
