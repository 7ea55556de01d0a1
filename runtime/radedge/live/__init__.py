"""``radedge live``: video in, one page out. docs/cart.md describes it.

source ─→ session ─→ viewers ─→ server ─→ page
                        └─→ saving
"""
