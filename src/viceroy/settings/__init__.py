"""The settings that every run has, whatever it trains."""
