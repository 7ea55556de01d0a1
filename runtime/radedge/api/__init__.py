"""``radedge api``: inference over HTTP.

Files go to worker processes, where a decoder may crash. Raw tensors need no decoder, so they run in the
server's own process, with no further copy.
"""
