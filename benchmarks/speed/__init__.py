"""What the gate costs, as ratios measured side by side in one run."""
