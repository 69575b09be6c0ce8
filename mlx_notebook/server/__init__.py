"""An endpoint on this process's engine that speaks OpenAI's protocol."""
