"""``radedge serve``: StoreSCP → spool → an analyser for each bundle → spool → StoreSCU.

The parts share nothing but the spool, so each picks up after a crash from what is on disk.
"""
