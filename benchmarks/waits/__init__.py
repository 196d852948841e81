"""Everything that a user waits for, beside diffusers or plain torch."""
