"""The %%chat and %chat magics. They parse their line, and delegate to `chat`."""
