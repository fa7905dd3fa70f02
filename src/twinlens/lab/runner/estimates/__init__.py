"""What a study will cost in memory, disk and time."""
