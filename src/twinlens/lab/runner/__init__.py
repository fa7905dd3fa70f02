"""Getting a study done: jobs, workers, Slurm, status and estimates."""
