"""The search for a recipe that meets goals of quality and speed."""
