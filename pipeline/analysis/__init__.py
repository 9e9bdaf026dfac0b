"""The analyses. Each is a function `kind(models, data, **options) -> Result`."""
