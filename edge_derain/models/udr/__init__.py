"""UDR-S2Former, the transformer for rain streaks and raindrops."""
