"""What the lab's networks are trained to do."""
