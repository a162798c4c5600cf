"""What counts, what is best and what is due. Every other part asks here, and nothing here reads a clock or a disk."""
