"""What cells show. HTML is made here, once, for both the live view and the saved output."""
