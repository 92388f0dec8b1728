"""The weights that wgmma reads from shared memory or as e4m3, and copying any weights by TMA."""
