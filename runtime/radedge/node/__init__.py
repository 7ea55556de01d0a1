"""``radedge serve``: listener → spool → desks, one for each bundle → spool → courier.

The parts share nothing but the spool, so each picks up after a crash from what is on disk.
"""
