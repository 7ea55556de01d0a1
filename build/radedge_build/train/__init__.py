"""Training: from labelled images to the checkpoints that ``radedge build`` takes."""
