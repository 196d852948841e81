"""Images, and the records of how they were made."""
