"""Reading the values that users pass: plain data, other libraries' types and pictures."""
