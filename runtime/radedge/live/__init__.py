"""``radedge live``: video in, one page out. Frames go from sources to session, viewers and server."""
