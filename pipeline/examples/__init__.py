"""The built-in models and data. Only config refers to them, as it would to a user's own."""
