"""What normal rows look like, learned from rows that are not all normal, and how strange a new row is."""
