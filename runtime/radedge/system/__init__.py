"""What radedge needs of the machine: a cache, whole files, and its cores."""
