"""Writers. They take results and know nothing of how those were made."""
