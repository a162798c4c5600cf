"""`isorun import`: from a W&B sweep file to one of isorun's."""
