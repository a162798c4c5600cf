"""From what an attempt's processes logged about files to its code, its packages and its clashes with other runs."""
