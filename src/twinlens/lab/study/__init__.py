"""What a study is: its settings, its data and its run folder."""
