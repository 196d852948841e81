"""Other programs' image records and prompt syntax, for the CLI and the server alike."""
