"""The back end that asks an OpenAI-compatible server. Only `server.py` imports openai."""
