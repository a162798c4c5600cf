"""What runs need of memory, and what to change after one has run out."""
