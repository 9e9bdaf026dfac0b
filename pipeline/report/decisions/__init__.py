"""For each model that could be shipped: `ship`, `check` or `reject`, why, and what to do next."""
