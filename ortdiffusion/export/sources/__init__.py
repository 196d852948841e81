"""A model's files: finding, downloading and reading them."""
