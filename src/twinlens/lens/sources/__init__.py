"""From what a user names to subjects: backends, with the rows that they share."""
