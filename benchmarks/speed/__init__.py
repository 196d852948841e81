"""ortdiffusion beside other ways to run the same model: `make bench`."""
