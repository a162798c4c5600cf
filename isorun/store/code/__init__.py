"""Which code each attempt ran: finding the project's files, keeping them, comparing them, and freezing them."""
