"""Speed, as ratios to other libraries measured in the same run. See docs/performance.md."""
