"""Running a pipeline's fixed sequence of steps, on the host or on a GPU, one frame or a stream at a time."""
