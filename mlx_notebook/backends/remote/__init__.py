"""The back end that asks an OpenAI-compatible server. `backend.py` leads to the rest, and itself needs no openai."""
