"""The lab trains populations of small networks, and hands them to the lens."""
