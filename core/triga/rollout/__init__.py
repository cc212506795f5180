"""Running episodes: which ones, the collector that steps them, and the engine that decides."""
