"""From the dicts and types that users give as a schema to JSON Schema that can be enforced."""
